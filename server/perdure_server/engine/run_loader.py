"""Brings runs into a step, from the cache where it can, and as many as the step has room for."""

from collections.abc import Collection, Container, Hashable, Iterable

from sqlalchemy import Connection

from perdure._shared.limits import KIB
from perdure_server.core.decision import DecisionContext
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import STAGE_BYTES
from perdure_server.engine.bounds import Bounds
from perdure_server.engine.run_cache import RunCache
from perdure_server.store.queries import run_reads

# No server keeps a run for longer, so a later time means that the clock has gone back.
MAX_CLAIM_SECONDS = 60
# A stale run that is smaller is read anew, along with the others, rather than patched up by itself.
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
        self.runs: dict[str, Run] = {}
        self.wanted: set[str] = set()
        # The runs that were wanted and can't be had in this step. The next three sets say why, for some of them.
        self.locked: set[str] = set()
        # The step had no room left to read them.
        self.postponed: set[str] = set()
        # They are too large to be read in any step.
        self.too_large: set[str] = set()
        # Their rows say that a large operation has them, which is not one of this server's.
        self.busy: set[str] = set()
        self.budget = bounds.transaction
        # Empty for a large operation, which reads a snapshot, and which has claimed its runs.
        self.lock = "FOR UPDATE"

        self._connection = connection
        self._cache = cache
        self._ctx = ctx
        self._max_run_size = bounds.part
        self._reserved = reserved
        self._shared = shared

    def load(self, run_ids: Iterable[str], *, skip_locked: bool = False) -> None:
        """On a shared database this locks the runs, and checks what was cached. The first ones get the room."""
        # The core starts runs of its own, for a schedule's tick or a workflow's step.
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
            run_reads.fill(self._connection, unfilled)

    def load_if_free(self, run_ids: Collection[str]) -> None:
        """Put those that another server has locked in `locked`."""
        self.load(run_ids, skip_locked=True)
        missing = [run_id for run_id in run_ids if run_id not in self.runs and run_id not in self.locked]
        if self._shared and missing:
            self.locked.update(run.id for run in run_reads.runs(self._connection, missing))

    def is_busy(self, stored: Run) -> bool:
        is_claimed = 0 < stored.busy_until - self._ctx.now <= MAX_CLAIM_SECONDS
        return stored.operation is not None or (is_claimed and self._shared and bool(self.lock))

    def _accept(self, stored: Run) -> bool:
        """Return whether the run has yet to be given its contents."""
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
        # It is out of the cache meanwhile, in case the reading fails half-way.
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
    if cached.version == stored.version:
        return True
    return (
        cached.version < stored.version
        and cached.graph_version == stored.graph_version
        and cached.size > _SMALL_BYTES
    )
