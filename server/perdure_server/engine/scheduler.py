"""Moves schedules on, in the same transaction as the runs that they start."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import inf

from perdure_server.core import schedules
from perdure_server.core.model import Run
from perdure_server.core.schedules import Schedule, Tick
from perdure_server.engine.step import Step
from perdure_server.store import schedules as stored
from perdure_server.store.schedules import ScheduleKey

_SCHEDULES_PER_STEP = 50


class StepLedger:
    """A schedule's runs and ticks as one step sees them."""

    def __init__(self, step: Step, schedule: Schedule) -> None:
        self._step = step
        self._key = (schedule.app, schedule.name)
        self._unwritten: dict[tuple[float, str], Tick] = {}

    def open_runs(self) -> Sequence[Run]:
        self._step.load(stored.open_run_ids(self._step.connection, *self._key))
        runs = self._step.runs.values()
        return [run for run in runs if (run.app, run.schedule) == self._key and not run.status.is_terminal]

    def queued(self, limit: int, *, only_backfilled: bool) -> Sequence[Tick]:
        self.flush()
        return stored.queued(self._step.connection, *self._key, limit, only_backfilled)

    def times_taken(self, start: float, end: float) -> set[float]:
        self.flush()
        return stored.times_taken(self._step.connection, *self._key, start, end)

    def record(self, tick: Tick) -> None:
        self._unwritten[tick.scheduled_for, tick.trigger_id] = tick

    def flush(self) -> None:
        stored.record(
            self._step.connection, *self._key, list(self._unwritten.values()), self._step.moment.now
        )
        self._step.moment.changes.ticks += [(*self._key, tick.outcome) for tick in self._unwritten.values()]
        self._unwritten.clear()


@contextmanager
def changing(step: Step, schedule: Schedule) -> Iterator[StepLedger]:
    """Write the schedule and its new ticks when the block ends, unless it refuses."""
    ledger = StepLedger(step, schedule)
    yield ledger
    ledger.flush()
    stored.save(step.connection, schedule)
    step.schedules[schedule.app, schedule.name] = schedule


class Scheduler:
    def __init__(self) -> None:
        self._next_at = -inf
        # The schedules that may be able to start a queued tick. None until the database has been asked.
        self._nudged: set[ScheduleKey] | None = None

    @property
    def next_due(self) -> float:
        return -inf if self._nudged is None or self._nudged else self._next_at

    def forget(self) -> None:
        self._next_at, self._nudged = -inf, None

    def tick(self, step: Step) -> None:
        now = step.moment.now
        for key, schedule in step.schedules.items():
            self._nudge(key, schedule.queued_count > 0)
            self._next_at = min(self._next_at, schedule.next_at or inf)
        if now < self.next_due:
            return

        if self._nudged is None:
            self._nudged = set(stored.with_queued_ticks(step.connection))
        earliest = stored.earliest(step.connection, _SCHEDULES_PER_STEP)
        keys = {(app, name) for at, app, name in earliest if at <= now}
        keys |= {self._nudged.pop() for _ in range(min(len(self._nudged), _SCHEDULES_PER_STEP))}

        for schedule in stored.load(step.connection, list(keys), "FOR UPDATE SKIP LOCKED"):
            with changing(step, schedule) as ledger:
                self._nudge((schedule.app, schedule.name), schedules.advance(schedule, ledger, step.moment))

        following = stored.earliest(step.connection, 1) if keys else earliest
        self._next_at = following[0][0] if following else inf

    def note_changes(self, step: Step, *, ticked: bool) -> None:
        """A run that has ended may let a queued tick start."""
        for run in step.moment.changes.runs.values():
            if run.schedule is not None:
                self._nudge((run.app, run.schedule), run.status.is_terminal)
        if step.schedules and not ticked:
            self.forget()

    def _nudge(self, key: ScheduleKey, is_worth_it: bool) -> None:
        if is_worth_it and self._nudged is not None:
            self._nudged.add(key)
