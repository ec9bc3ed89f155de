"""Deletes the markers that can no longer be needed."""

import asyncio

from perdure._database import markers
from perdure._rpc.transport import Connection
from perdure._shared import limits
from perdure._shared.errors import Unavailable
from perdure._worker.database.queries import Queries
from perdure.v1 import transaction_service_pb2 as wire

_CALL_SECONDS = 10
_SHORTEST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 30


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
                await asyncio.sleep(_SHORTEST_PAUSE_SECONDS)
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


class Sweeper:
    """Each marker says when it is next due, so a sweep reads only those that are, and a bounded number of them."""

    def __init__(self, queries: Queries, owner: Owner, shortest_keep: float) -> None:
        self.task = f"clean up after the transactions in {queries.database}"
        self._queries = queries
        self._owner = owner
        self._pause = min(max(shortest_keep / 4, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)

    async def work(self) -> float:
        """Sweep once, and return the seconds until the next sweep."""
        server = await self._owner.check([])
        due = await self._queries.run(markers.due, server.owner, server.now, limits.KEYS_PER_CHECK)
        if not due:
            return self._pause

        reply = await self._owner.check(due)
        if reply.owner == server.owner:
            answered = {*reply.spent, *reply.in_use}
            asked = [each for each in due if each.idempotency_key in answered]
            await self._queries.run(markers.settle, reply.owner, reply.now, asked, set(reply.spent))
            if len(asked) == len(due) < limits.KEYS_PER_CHECK:
                return self._pause
        return _SHORTEST_PAUSE_SECONDS
