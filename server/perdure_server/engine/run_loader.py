"""Loads runs into a transaction, from the cache where possible, and within the transaction's budget.

On SQLite this server is the only writer, so a cached run is always current. On a shared database another server may
have changed the run, so the loader locks the run's row and compares versions. A stale run is then read again or, if
it is large, updated with only the rows that have changed.
"""

from collections.abc import Collection, Container, Hashable, Iterable

from sqlalchemy import Connection

from perdure._shared.limits import KIB
from perdure_server.core.decision import DecisionContext
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import STAGE_BYTES
from perdure_server.engine.bounds import Bounds
from perdure_server.engine.run_cache import RunCache
from perdure_server.store.errors import Damaged
from perdure_server.store.queries import run_reads

# No large operation marks a run busy for longer than this. A mark that ends later means that the clock went back.
MAX_BUSY_SECONDS = 60
# An out-of-date cached run up to this size is read again whole, in the same query as other runs. Reading only its
# changed rows would take queries of its own.
_SMALL_BYTES = 32 * KIB


class RunLoader:
    def __init__(
        self,
        connection: Connection,
        cache: RunCache,
        ctx: DecisionContext,
        bounds: Bounds,
        reserved: Container[Hashable],
        *,
        shared: bool,
    ) -> None:
        # The loaded runs, by id.
        self.runs: dict[str, Run] = {}
        # The ids of all the runs that were requested, whether or not they could be loaded.
        self.wanted: set[str] = set()
        # The requested runs that are not available to this transaction. It includes those of the next four fields.
        self.locked: set[str] = set()
        # The runs that were not read because the budget was used up.
        self.postponed: set[str] = set()
        # The runs that are too large for any ordinary transaction to read. A large operation will load them.
        self.too_large: set[str] = set()
        # The runs whose rows show that a large operation is changing them, other than an operation that this server
        # began.
        self.busy: set[str] = set()
        # The runs whose rows can't be decrypted, each with the error's message.
        self.damaged: dict[str, str] = {}
        self.budget = bounds.transaction
        # The SQL locking clause. It is empty for a large operation, which has marked its runs busy and reads them from
        # a database snapshot.
        self.lock = "FOR UPDATE"

        self._connection = connection
        self._cache = cache
        self._ctx = ctx
        self._max_run_size = bounds.part
        self._reserved = reserved
        self._shared = shared

    def load(self, run_ids: Iterable[str], *, skip_locked: bool = False) -> None:
        """Load these runs into `runs`, and lock them if the database is shared.

        If the budget runs out, the runs that come first in `run_ids` are the ones that get loaded.
        """
        # Include the runs that the core has started in this transaction, for a schedule's tick or a workflow's step.
        self.runs |= self._ctx.changes.runs
        to_read = []
        for run_id in dict.fromkeys(run_ids):
            if not run_id or run_id in self.runs or run_id in self.locked:
                continue
            self.wanted.add(run_id)
            if run_id in self._reserved:
                self.locked.add(run_id)
            elif not self._shared and (cached := self._cache.take(run_id)):
                self.runs[run_id] = cached
            else:
                to_read.append(run_id)

        if to_read:
            lock = self.lock and self.lock + " SKIP LOCKED" * skip_locked
            found = {run.id: run for run in run_reads.runs(self._connection, to_read, lock)}
            unfilled = [stored for stored in filter(None, map(found.get, to_read)) if self._accept(stored)]
            self._fill(unfilled)

    def load_if_free(self, run_ids: Collection[str]) -> None:
        """Load these runs without waiting for locks. Runs that another server has locked are added to `locked`."""
        self.load(run_ids, skip_locked=True)
        missing = [run_id for run_id in run_ids if run_id not in self.runs and run_id not in self.locked]
        if self._shared and missing:
            self.locked.update(run.id for run in run_reads.runs(self._connection, missing))

    def is_busy(self, stored: Run) -> bool:
        """Whether the run's row shows that a large operation has marked the run busy or is still writing it."""
        is_marked = 0 < stored.busy_until - self._ctx.now <= MAX_BUSY_SECONDS
        return stored.operation is not None or (is_marked and self._shared and bool(self.lock))

    def _fill(self, runs: list[Run]) -> None:
        try:
            run_reads.fill(self._connection, runs)
        except Damaged:
            # The failed read may have left the runs half filled, so each is read again by itself.
            for run in run_reads.runs(self._connection, [each.id for each in runs]):
                try:
                    run_reads.fill(self._connection, [run])
                    self.runs[run.id] = run
                except Damaged as error:
                    del self.runs[run.id]
                    self._mark_damaged(run.id, str(error))

    def _mark_damaged(self, run_id: str, damage: str) -> bool:
        self.locked.add(run_id)
        self.damaged[run_id] = damage
        return False

    def _accept(self, stored: Run) -> bool:
        """Given a run's current row, add the run to `runs` or mark it unavailable.

        Return True if the caller must still read the run's stages and context.
        """
        if stored.damage:
            return self._mark_damaged(stored.id, stored.damage)
        if self.is_busy(stored):
            return self._mark_unavailable(stored, self.busy)

        cached = self._cache.peek(stored.id)
        if stored.status.is_terminal or (cached and not _can_catch_up(cached, stored)):
            self._cache.take(stored.id)
            cached = None

        if cached and cached.version == stored.version:
            cached.busy_until = stored.busy_until
        elif stored.status.is_terminal:
            self.runs[stored.id] = stored
            return False
        elif self.budget <= 0:
            return self._mark_unavailable(stored, self.postponed)
        elif not cached:
            if stored.size > self._max_run_size:
                return self._mark_unavailable(stored, self.too_large)
            self.budget -= stored.size
            self.runs[stored.id] = stored
            return True
        elif not self._catch_up(cached, stored):
            return self._mark_unavailable(stored, self.too_large)

        self._cache.take(stored.id)
        self.runs[stored.id] = cached
        return False

    def _catch_up(self, cached: Run, stored: Run) -> bool:
        """Update a stale cached run in place. Return False if too many of its rows have changed."""
        # Remove the run from the cache first, so that a failed read cannot leave it there half updated.
        self._cache.take(cached.id)
        count = run_reads.catch_up(self._connection, cached, stored, self._max_run_size // STAGE_BYTES)
        if count is None:
            self._cache.put_back([cached], self._ctx.now)
            self.budget -= self._max_run_size // 4
            return False
        self.budget -= count * STAGE_BYTES
        return True

    def _mark_unavailable(self, stored: Run, reason: set[str]) -> bool:
        self.locked.add(stored.id)
        reason.add(stored.id)
        return False


def _can_catch_up(cached: Run, stored: Run) -> bool:
    """Whether the cached run is current, or is worth updating in place."""
    if cached.version == stored.version:
        return True
    return (
        cached.version < stored.version
        and cached.graph_version == stored.graph_version
        and cached.size > _SMALL_BYTES
    )
