"""Fires the stages' timers. They live in an index; all that is remembered here is the earliest."""

from math import inf

from perdure_server.core.runs import starting
from perdure_server.engine.parts import Outcome, Part
from perdure_server.engine.transaction import Step
from perdure_server.store.queries import reads

_TIMERS_PER_STEP = 500


class _Timer(Part):
    def __init__(self, run_id: str, position: int) -> None:
        self.run_ids = [run_id]
        self.position = position

    def decide(self, step: Step) -> None:
        if (run := step.runs.get(self.run_ids[0])) and (stage := run.stages.get(self.position)):
            starting.wake(run, stage, step.moment)


class Timers:
    def __init__(self) -> None:
        # No timer is due before this. It may be too early, which costs one query.
        self.next_due = -inf

    def forget(self) -> None:
        self.next_due = -inf

    def fire(self, step: Step, excluded: list[str]) -> None:
        now = step.moment.now
        if now < self.next_due:
            return

        earliest = reads.timers(step.connection, _TIMERS_PER_STEP + 1, excluded)
        due = [timer for timer in earliest[:_TIMERS_PER_STEP] if timer[0] <= now]
        self.next_due = earliest[len(due)][0] if len(due) < len(earliest) else inf

        step.loader.load((run_id for _, run_id, _ in due), skip_locked=True)
        for due_at, run_id, position in due:
            run = step.runs.get(run_id)
            if run is None or step.decide(_Timer(run_id, position)) is not Outcome.DECIDED:
                self.next_due = min(self.next_due, due_at)
            elif stage := run.stages.get(position):
                self.next_due = min(self.next_due, stage.due_at or inf)

    def note_set(self, step: Step) -> None:
        """Remember the timers that this step sets."""
        set_times = [stage.due_at for stage in step.moment.changes.stages if stage.due_at is not None]
        self.next_due = min([self.next_due, *set_times])
