"""A schedule's runs and ticks as one step sees them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from perdure._enums import TickOutcome
from perdure_server.core.model import Run
from perdure_server.core.moment import LINE_COST
from perdure_server.core.schedules import Schedule, Tick
from perdure_server.engine.step import Step
from perdure_server.store import schedules as stored


class StepLedger:
    def __init__(self, step: Step, schedule: Schedule) -> None:
        self.unwritten: dict[tuple[float, str], Tick] = {}
        self._step = step
        self._key = (schedule.app, schedule.name)

    def pipeline(self) -> bytes:
        return self._pipeline

    @cached_property
    def _pipeline(self) -> bytes:
        return stored.pipeline(self._step.connection, *self._key)

    def open_run_ids(self) -> Sequence[str]:
        at_hand = self._step.runs | self._step.moment.changes.runs
        others = [
            each for each in stored.open_run_ids(self._step.connection, *self._key) if each not in at_hand
        ]
        own = (run for run in at_hand.values() if (run.app, run.schedule) == self._key)
        return sorted([*others, *(run.id for run in own if not run.status.is_terminal)])

    def run(self, run_id: str) -> Run | None:
        run = self._step.runs.get(run_id) or self._step.moment.changes.runs.get(run_id)
        if run is None:
            # It was reopened after the tick had become a large operation, which must now be decided again.
            self._step.locked.add(run_id)
        return run

    def queued(self, limit: int, *, only_backfilled: bool) -> Sequence[Tick]:
        found = stored.queued(self._step.connection, *self._key, limit + len(self.unwritten), only_backfilled)
        ticks = {(tick.scheduled_for, tick.trigger_id): tick for tick in found} | self.unwritten
        waiting = (ticks[key] for key in sorted(ticks) if ticks[key].outcome is TickOutcome.QUEUED)
        return [tick for tick in waiting if tick.backfilled or not only_backfilled][:limit]

    def times_taken(self, start: float, end: float) -> set[float]:
        """It is asked before any tick is recorded."""
        return stored.times_taken(self._step.connection, *self._key, start, end)

    def record(self, tick: Tick) -> None:
        self.unwritten[tick.scheduled_for, tick.trigger_id] = tick


@contextmanager
def changing(step: Step, schedule: Schedule) -> Iterator[StepLedger]:
    """Write the schedule and its new ticks when the block ends, unless it refuses."""
    ledger, key = StepLedger(step, schedule), (schedule.app, schedule.name)
    yield ledger

    ticks = ledger.unwritten.values()
    schedule.version += 1
    step.write_now(stored.write_of(schedule), stored.write_of_ticks(*key, ticks, step.moment.now))
    step.moment.changes.ticks += [(*key, tick.outcome) for tick in ticks]
    step.spend(len(ticks) * LINE_COST)
    step.schedules[key] = schedule
