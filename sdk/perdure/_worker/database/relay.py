"""Sends an outbox's rows to the server, in order.

A row is deleted only after the server has answered, so a crash makes a relay send it again. The ids in its request
make the server apply it once.
"""

import time
from collections.abc import Iterator, Mapping
from math import inf

from perdure._database.outbox_table import ANNOUNCE_SECONDS, OutboxTable, Refusal
from perdure._rpc.transport import Connection
from perdure._shared import limits
from perdure._shared.errors import Conflict, InvalidRequest
from perdure._shared.status_codes import details_of, status_of
from perdure._util.worker_log import log
from perdure._worker.database.owner import Owner
from perdure._worker.database.queries import Queries
from perdure.v1.transaction_service_pb2 import OutboxRequest, RelayOutboxRequest

_CALL_SECONDS = 30
# An idle relay looks for rows less and less often, from the shortest pause up to the longest.
_SHORTEST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 0.25

Batch = dict[int, OutboxRequest]


class Relay:
    def __init__(self, table: OutboxTable, queries: Queries, connection: Connection, owner: Owner) -> None:
        self.description = f"relay the outbox {table.name!r} in {table.database}"
        self._table = table
        self._queries = queries
        self._connection = connection
        self._owner = owner
        self._announced_as, self._announced_at = "", -inf
        self._pause = _SHORTEST_PAUSE_SECONDS

    async def has_waiting(self) -> bool:
        return await self._queries.run(self._table.has_waiting)

    async def work(self) -> float:
        """Relay the rows of one claim, and return the seconds until the next try."""
        await self._refuse_to_share()
        claim = await self._queries.run(self._table.claim)
        if claim is None:
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
            return self._pause

        done: list[int] = []
        refusals: dict[int, Refusal] = {}
        try:
            for batch in _batches(claim.requests):
                refusals |= await self._send(batch)
                done += batch.keys() - refusals.keys()
                if time.time() > claim.until:
                    break
        finally:
            await self._queries.run(self._table.settle, claim, done, refusals)
            for id, refusal in refusals.items():
                log.error(
                    "the server refused row %d of the outbox %r, which is kept for outbox.retry or outbox.discard: %s",
                    *(id, self._table.name, refusal.message),
                )
        self._pause = _SHORTEST_PAUSE_SECONDS
        return 0

    async def leave(self) -> None:
        if self._announced_as:
            await self._queries.run(self._table.withdraw, self._announced_as)

    async def _refuse_to_share(self) -> None:
        """Raise if another application's workers relay this outbox too, since each would take the other's rows."""
        if time.monotonic() < self._announced_at + ANNOUNCE_SECONDS:
            return
        self._announced_as = (await self._owner.check([])).owner
        if not await self._queries.run(self._table.announce, self._announced_as):
            raise Conflict(
                "workers of another application or server relay it too; give each its own, as in "
                "app.outbox(engine, name='billing')"
            )
        self._announced_at = time.monotonic()

    async def _send(self, batch: Batch) -> dict[int, Refusal]:
        """Return the refusals by the ids of their rows."""
        request, ids = RelayOutboxRequest(requests=batch.values()), list(batch)
        try:
            reply = await self._connection.call_async("RelayOutbox", request, _CALL_SECONDS)
            return {ids[index]: refusal for index, refusal in reply.refusals.items()}
        except InvalidRequest as error:
            if len(batch) == 1:
                return {ids[0]: Refusal(code=status_of(error).value[0], message=details_of(error))}

        # The call was refused as a whole, as for its size. Find the rows that are at fault.
        refusals: dict[int, Refusal] = {}
        for id, each in batch.items():
            refusals |= await self._send({id: each})
        return refusals


def _batches(requests: Mapping[int, OutboxRequest]) -> Iterator[Batch]:
    """Split the requests, in order, into batches in which no two can concern the same run.

    Starts can, if they share a key or an idempotency key. A signal goes alone, since a run has several names.
    """
    batch: Batch = {}
    taken: set[object] = set()
    room = limits.BATCH_BYTES
    for id, request in requests.items():
        start, size = request.start, request.ByteSize()
        names = {start.idempotency_key, (start.pipeline.name, start.pipeline.key or id)}
        is_start = request.HasField("start")
        if batch and (not is_start or size > room or names & taken):
            yield batch
            batch, taken, room = {}, set(), limits.BATCH_BYTES
        batch[id] = request
        taken |= names
        room = room - size if is_start else -1
    if batch:
        yield batch
