"""Fires the ticks of schedules.

A schedule moves to its next time in the same transaction that records the tick and starts its run. The schedule's
row is locked meanwhile, so a tick fires only once, however many servers there are.
"""

from itertools import islice
from math import inf

from perdure_server.core.costs import STAGE_COST
from perdure_server.core.schedules import ticking
from perdure_server.core.schedules.ticking import Schedule
from perdure_server.engine.parts import Outcome, Part
from perdure_server.engine.schedules.tick_store import TickStore, changing
from perdure_server.engine.transaction import Transaction
from perdure_server.store.queries import schedules as stored
from perdure_server.store.queries.schedules import ScheduleKey

_SCHEDULES_PER_TRANSACTION = 50


class _Advance(Part):
    """Fires one schedule's due ticks, and starts those of its queued ticks that can start."""

    schedule_key: ScheduleKey

    def __init__(self, txn: Transaction, key: ScheduleKey) -> None:
        self.schedule_key = key
        self.could_start_more = False
        schedule = txn.schedules[key]
        self._max_starts = max(txn.bounds.transaction // schedule.pipeline_cost, 1)
        if ticking.replaces(schedule, txn.ctx):
            self.run_ids = TickStore(txn, schedule).next_to_cancel()

    def cost(self, txn: Transaction) -> int:
        schedule = txn.schedules[self.schedule_key]
        to_cancel = sum(run.open_count for run in map(txn.runs.get, self.run_ids) if run)
        # The cost is 0 if no tick can start, but finding that out takes queries. So it is checked only if the pipeline
        # is so large that this part would otherwise become a large operation.
        is_idle = schedule.pipeline_cost > txn.bounds.part and not (
            ticking.is_due(schedule, txn.ctx) or ticking.startable(schedule, TickStore(txn, schedule), 1)
        )
        return 0 if is_idle else schedule.pipeline_cost + to_cancel * STAGE_COST

    def decide(self, txn: Transaction) -> None:
        if schedule := txn.schedules.get(self.schedule_key):
            with changing(txn, schedule, self.run_ids) as tick_store:
                self.could_start_more = ticking.advance(schedule, tick_store, self._max_starts, txn.ctx)


class Scheduler:
    def __init__(self) -> None:
        # No schedule that this server knows of has a tick due before this time.
        self._next_at = -inf
        # An ordered set of the schedules that may be able to start a queued tick, or None if the set must be read from
        # the database again.
        self._to_check: dict[ScheduleKey, None] | None = None

    @property
    def next_due(self) -> float:
        return -inf if self._to_check is None or self._to_check else self._next_at

    def invalidate(self) -> None:
        self._next_at, self._to_check = -inf, None

    def tick(self, txn: Transaction) -> None:
        """Advance a limited number of the schedules that are due or that may be able to start a queued tick."""
        now = txn.ctx.now
        for key, schedule in txn.schedules.items():
            self._check_later(key, schedule.queued_count > 0)
            self._next_at = min(self._next_at, schedule.next_at or inf)
        if now < self.next_due:
            return

        if self._to_check is None:
            self._to_check = dict.fromkeys(stored.with_queued_ticks(txn.connection))
        earliest = self._earliest(txn, _SCHEDULES_PER_TRANSACTION)
        keys = {(app, name) for at, app, name in earliest if at <= now}
        to_check = list(islice(self._to_check, _SCHEDULES_PER_TRANSACTION))
        for key in to_check:
            del self._to_check[key]
        keys.update(key for key in to_check if key not in txn.reserved)

        for schedule in stored.load(txn.connection, list(keys), "FOR UPDATE SKIP LOCKED"):
            self._advance(txn, schedule)

        following = self._earliest(txn, 1) if keys else earliest
        self._next_at = following[0][0] if following else inf

    def _advance(self, txn: Transaction, schedule: Schedule) -> None:
        key = (schedule.app, schedule.name)
        txn.schedules[key] = schedule
        advance = _Advance(txn, key)
        txn.loader.load_if_free(advance.run_ids)
        outcome = txn.decide(advance)
        self._check_later(key, advance.could_start_more or outcome is Outcome.POSTPONED)

    def _earliest(self, txn: Transaction, limit: int) -> list[tuple[float, str, str]]:
        """Return the next time, application and name of the schedules that are due first.

        Schedules that large operations are changing are left out. When an operation ends, the engine searches the
        database again, and finds its schedule then.
        """
        more = limit
        while True:
            found = stored.earliest(txn.connection, more)
            free = [each for each in found if each[1:] not in txn.reserved]
            if len(free) >= limit or len(found) < more:
                return free[:limit]
            more *= 4

    def note_changes(self, txn: Transaction, *, ticked: bool) -> None:
        """Remember the schedules whose runs the transaction has ended, since a queued tick may now be able to start.

        `ticked` says whether `tick` was called for this transaction.
        """
        for run in txn.ctx.changes.runs.values():
            if run.schedule is not None:
                self._check_later((run.app, run.schedule), run.status.is_terminal)
        if txn.schedules and not ticked:
            self.invalidate()

    def _check_later(self, key: ScheduleKey, may_start: bool) -> None:
        if may_start and self._to_check is not None:
            self._to_check[key] = None
