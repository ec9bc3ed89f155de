"""Deletes the markers that can no longer be needed."""

from perdure._database import markers
from perdure._shared import limits
from perdure._worker.database.owner import Owner
from perdure._worker.database.queries import Queries

_SHORTEST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 30


class Sweeper:
    """Each marker says when it is next due, so a sweep reads only those that are, and a bounded number of them."""

    def __init__(self, queries: Queries, owner: Owner, shortest_keep: float) -> None:
        self.description = f"clean up after the transactions in {queries.database}"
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
