"""Gives the core's scheduling rules, which do no I/O, access to a schedule's stored runs and ticks."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate

from perdure._shared.enums import RunStatus, TickOutcome
from perdure._shared.errors import InvalidRequest
from perdure_server.core.costs import LINE_COST
from perdure_server.core.model.run import Run
from perdure_server.core.schedules.ticking import Schedule, Tick
from perdure_server.engine.transaction import Transaction
from perdure_server.store.errors import Damaged
from perdure_server.store.queries import run_reads
from perdure_server.store.queries import schedules as stored

OPEN = [status for status in RunStatus if not status.is_terminal]
_UNCANCELLED = [status for status in OPEN if status is not RunStatus.CANCELLING]
_CANCELLED_AT_ONCE = 500


class TickStore:
    """One schedule's runs and ticks, including the current transaction's unwritten changes."""

    def __init__(self, txn: Transaction, schedule: Schedule, cancellable: Collection[str] = ()) -> None:
        # The ids of the runs that this transaction has tried to load so that a tick can cancel them.
        self._cancellable = cancellable
        self.unwritten: dict[tuple[float, str], Tick] = {}
        self._txn = txn
        self._key = (schedule.app, schedule.name)

    def pipeline(self) -> bytes:
        return self._pipeline

    @cached_property
    def _pipeline(self) -> bytes:
        try:
            return stored.pipeline(self._txn.connection, *self._key)
        except Damaged as error:
            # This fails the tick, which then shows the message.
            raise InvalidRequest(str(error)) from None

    def open_run_ids(self, statuses: Collection[RunStatus] = OPEN) -> Sequence[str]:
        loaded = self._loaded_runs()
        found = stored.run_ids(self._txn.connection, *self._key, statuses)
        if statuses is OPEN:
            self._txn.open_runs_seen[self._key] = set(found)
        own = (run for run in loaded.values() if (run.app, run.schedule) == self._key)
        return sorted(
            [
                *(each for each in found if each not in loaded),
                *(run.id for run in own if run.status in statuses),
            ]
        )

    def uncancelled_runs(self) -> Sequence[Run | None]:
        """Return the open runs that are not being cancelled.

        The list has None in place of each run that this transaction has not loaded for cancelling.
        """
        loaded = self._loaded_runs()
        return [
            loaded.get(each) if each in self._cancellable else None
            for each in self.open_run_ids(_UNCANCELLED)
        ]

    def next_to_cancel(self) -> Sequence[str]:
        """Return the ids of the next runs to cancel: as many as fit in the budget, and at least one if any exist."""
        run_ids = self.open_run_ids(_UNCANCELLED)[:_CANCELLED_AT_ONCE]
        sizes = {run.id: run.size for run in run_reads.runs(self._txn.connection, run_ids)}
        totals = accumulate(sizes.get(each, 0) for each in run_ids)
        return run_ids[: max(sum(total <= self._txn.bounds.transaction for total in totals), 1)]

    def _loaded_runs(self) -> dict[str, Run]:
        return self._txn.runs | self._txn.ctx.changes.runs

    def queued(self, limit: int, *, only_backfilled: bool) -> Sequence[Tick]:
        """Return the earliest ticks that are waiting to start."""
        found = stored.queued(self._txn.connection, *self._key, limit + len(self.unwritten), only_backfilled)
        ticks = {(tick.scheduled_for, tick.trigger_id): tick for tick in found} | self.unwritten
        waiting = (ticks[key] for key in sorted(ticks) if ticks[key].outcome is TickOutcome.QUEUED)
        return [tick for tick in waiting if tick.backfilled or not only_backfilled][:limit]

    def recorded_times(self, start: float, end: float) -> set[float]:
        """Return the times in this range whose ticks have started or are queued.

        Only stored ticks are considered, so call this before `record`.
        """
        return stored.recorded_times(self._txn.connection, *self._key, start, end)

    def record(self, tick: Tick) -> None:
        self.unwritten[tick.scheduled_for, tick.trigger_id] = tick


@contextmanager
def changing(txn: Transaction, schedule: Schedule, cancellable: Collection[str] = ()) -> Iterator[TickStore]:
    """Yield the schedule's `TickStore`. Write the schedule and its new ticks when the block ends, unless it raises."""
    tick_store, key = TickStore(txn, schedule, cancellable), (schedule.app, schedule.name)
    yield tick_store

    ticks = tick_store.unwritten.values()
    schedule.version += 1
    txn.write_now(stored.write_of(schedule), stored.write_of_ticks(*key, ticks, txn.ctx.now))
    txn.ctx.changes.ticks += [(*key, tick.outcome) for tick in ticks]
    txn.spend(len(ticks) * LINE_COST)
    txn.schedules[key] = schedule
