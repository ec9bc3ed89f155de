"""Asks the server whose rows this worker writes in the application's database, and which markers are spent."""

import asyncio

from perdure._database import markers
from perdure._rpc.transport import Connection
from perdure._shared.errors import Unavailable
from perdure.v1 import transaction_service_pb2 as wire

_CALL_SECONDS = 10
_PAUSE_SECONDS = 0.05


class Owner:
    """The id that tells this worker's markers from those of another application or server."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._id = ""

    async def id(self) -> str:
        """Wait for the server if the id is not known yet, since an outage must not fail the attempt that asks."""
        while not self._id:
            try:
                await self.check([])
            except Unavailable:
                await asyncio.sleep(_PAUSE_SECONDS)
        return self._id

    async def check(self, due: list[markers.Due]) -> wire.CheckIdempotencyKeysResponse:
        request = wire.CheckIdempotencyKeysRequest()
        for each in due:
            request.keys.add(run_id=each.run_id, idempotency_key=each.idempotency_key)
        reply: wire.CheckIdempotencyKeysResponse = await self._connection.call_async(
            "CheckIdempotencyKeys", request, _CALL_SECONDS
        )
        self._id = reply.owner
        return reply
