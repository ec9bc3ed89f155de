"""The standard health service, which says whether the server can commit."""

import asyncio
from collections.abc import AsyncIterator, Collection
from typing import Any

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from perdure._shared.errors import NotFound
from perdure._shared.truncation import quoted
from perdure_server.rpc.backend import Backend

_CHECK_SECONDS = 0.25


class Health:
    """Answers health checks and watches from the backend's current state.

    gRPC's own servicer is not used, because it must be told of each change, and a single watcher that does not read
    its stream blocks that update.
    """

    def __init__(self, backend: Backend, services: Collection[str]) -> None:
        self._backend = backend
        self._names = {"", *services}

    def check(self, request: HealthCheckRequest) -> HealthCheckResponse:
        if request.service not in self._names:
            raise NotFound(f"there is no service {quoted(request.service)}")
        return HealthCheckResponse(status=self._status(request.service))

    async def watch(self, request: HealthCheckRequest) -> AsyncIterator[HealthCheckResponse]:
        """Yield the current status and then each change of it, until the server shuts down."""
        sent = None
        while True:
            is_last = self._backend.is_closing
            if (status := self._status(request.service)) != sent:
                yield HealthCheckResponse(status=(sent := status))
            if is_last:
                return
            await asyncio.sleep(_CHECK_SECONDS)

    def _status(self, service: str) -> Any:
        if service not in self._names:
            return HealthCheckResponse.SERVICE_UNKNOWN
        return HealthCheckResponse.SERVING if self._backend.is_ready else HealthCheckResponse.NOT_SERVING
