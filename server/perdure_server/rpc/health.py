"""The standard health service, which says whether the server can commit."""

import asyncio
from collections.abc import AsyncIterator, Collection
from typing import Any

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from perdure._shared.errors import NotFound
from perdure._shared.truncation import quoted
from perdure_server.rpc.backend import Backend

_LOOK_SECONDS = 0.25


class Health:
    """The library's servicer must be told of each change, and one watcher that does not read blocks that."""

    def __init__(self, backend: Backend, services: Collection[str]) -> None:
        self._backend = backend
        self._names = {"", *services}

    def check(self, request: HealthCheckRequest) -> HealthCheckResponse:
        if request.service not in self._names:
            raise NotFound(f"there is no service {quoted(request.service)}")
        return HealthCheckResponse(status=self._status(request.service))

    async def watch(self, request: HealthCheckRequest) -> AsyncIterator[HealthCheckResponse]:
        """The status and each change of it, until the server shuts down."""
        told = None
        while True:
            is_last = self._backend.is_closing
            if (status := self._status(request.service)) != told:
                yield HealthCheckResponse(status=(told := status))
            if is_last:
                return
            await asyncio.sleep(_LOOK_SECONDS)

    def _status(self, service: str) -> Any:
        if service not in self._names:
            return HealthCheckResponse.SERVICE_UNKNOWN
        return HealthCheckResponse.SERVING if self._backend.is_ready else HealthCheckResponse.NOT_SERVING
