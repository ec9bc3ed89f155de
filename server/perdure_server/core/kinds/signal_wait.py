"""A stage that completes with a signal's payload. `waits/taken_signals.py` says when it gives a signal back."""

from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heappush

from perdure._shared import limits, step_identity, truncation, validation
from perdure._shared.enums import ErrorCode, StageStatus
from perdure.v1 import pipeline_pb2, run_pb2
from perdure.v1.worker_service_pb2 import Failure
from perdure.v1.workflow_pb2 import STEP_KIND_SIGNAL
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import transitions
from perdure_server.core.kinds import timeouts
from perdure_server.core.model.kind import Formatter, Kind
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.model.unread_signals import Signal
from perdure_server.core.payloads import Payload


@dataclass(slots=True)
class SignalWaitKind(Kind):
    tag = "signal_wait"
    stored_fields = (
        "signal",
        "other_signals",
        "taken",
        "given_back",
        "taken_name",
        "took_call",
        "came_with_start",
    )
    step_kind = STEP_KIND_SIGNAL

    # The name of the signal that the stage waits for.
    signal: str
    # More names. The stage takes the oldest signal that has any of its names.
    other_signals: Sequence[str] = ()
    # The number of the signal that the stage has taken. No other stage can take that signal meanwhile.
    taken: int | None = None
    # The number of a signal that the stage took and then made unread again. If a retry or a rerun resumes the workflow,
    # and the signal is still unread, the stage takes it again.
    given_back: int | None = None
    # About the signal that the stage took last: its name if that is one of `other_signals`, whether it was a call with
    # no answer yet, and whether it was sent with a start.
    taken_name: str = ""
    took_call: bool = False
    came_with_start: bool = False

    @property
    def names(self) -> Sequence[str]:
        return (self.signal, *self.other_signals)

    @classmethod
    def validate(cls, definition: pipeline_pb2.Stage) -> None:
        timeouts.validate(definition.wait_for_signal)
        if definition.wait_for_signal.signal:
            validation.check_name(definition.wait_for_signal.signal, "signal")
        others = definition.wait_for_signal.other_signals
        validation.check_count(1 + len(others), limits.SIGNAL_NAMES, "the names of one wait")
        for name in others:
            validation.check_name(name, "other_signals: a name")
        example = definition.wait_for_signal.payload_example
        validation.check_size(truncation.size_of(example), limits.EXAMPLE_BYTES, "payload_example")

    @classmethod
    def initial_state(cls, definition: pipeline_pb2.Stage) -> tuple[str, Sequence[str]]:
        wait = definition.wait_for_signal
        return (wait.signal or definition.name, tuple(wait.other_signals))

    @classmethod
    def step_target(cls, definition: pipeline_pb2.Stage) -> str:
        return step_identity.signal_target(cls(*cls.initial_state(definition)).names)

    def begin(self, run: Run, stage: Stage, ctx: DecisionContext) -> None:
        if any(name in run.unread for name in self.names):
            self.complete(run, stage, ctx)
        else:
            timeouts.start(stage, stage.definition().wait_for_signal, ctx.now)
            transitions.move(run, stage, StageStatus.WAITING_FOR_SIGNAL, ctx)
            self.index(run, stage)

    def wake(self, stage: Stage) -> Failure:
        message = f"signal {self._listed()} did not come before the timeout"
        return Failure(code=ErrorCode.TIMEOUT, message=message)

    def describe(self, run: Run, stage: Stage, formatter: Formatter) -> str:
        return f"waiting for signal {self._listed()}{timeouts.describe(stage, formatter)}"

    def _listed(self) -> str:
        return " or ".join(map(repr, self.names))

    def reset(self, run: Run, stage: Stage, ctx: DecisionContext) -> None:
        self.give_back(run, stage, ctx)
        self.given_back = None

    def index(self, run: Run, stage: Stage) -> None:
        if self.taken is not None and stage.step is not None:
            for outer in list(run.ancestors(stage))[1:]:
                run.descendant_signal_waits.setdefault(outer.position, {})[stage.position] = None
        elif stage.status is StageStatus.WAITING_FOR_SIGNAL:
            for name in self.names:
                # A name that never comes would otherwise keep an entry for every wait that has had it.
                run.first_waiting_for(name)
                heappush(run.signal_waits.setdefault(name, []), stage.position)

    def fill_view(self, view: run_pb2.StageView) -> None:
        view.signal = self.signal

    def complete(self, run: Run, stage: Stage, ctx: DecisionContext) -> None:
        """Complete the stage with the oldest unread signal of its names. The caller then advances the graph."""
        signal = run.unread.take_oldest(self.names)
        self.hold(run, stage, signal, ctx)

        stage.output_size = signal.size
        output = (run.id, stage.position, Payload.OUTPUT.value)
        ctx.copy((run.id, signal.number, Payload.SIGNAL.value), output, signal.size)
        transitions.end(run, stage, StageStatus.COMPLETED, ctx)

    def hold(self, run: Run, stage: Stage, signal: Signal, ctx: DecisionContext) -> None:
        """Record that the stage has taken a signal, which the caller has just removed from `run.unread`."""
        signal.unread = False
        run.unread_count -= 1
        ctx.changes.signals[run.id, signal.number] = signal

        self.taken, self.given_back = signal.number, None
        self.taken_name = "" if signal.name == self.signal else signal.name
        self.took_call, self.came_with_start = signal.number in run.open_calls, signal.came_with_start
        if stage.step is not None:
            self.index(run, stage)
        ctx.touch(run, stage)

    def release(self, stage: Stage) -> Signal | None:
        """Let go of the signal that the stage has taken, if any, and return it."""
        number, self.taken = self.taken, None
        if number is None:
            return None
        name = self.taken_name or self.signal
        return Signal(number, name, stage.output_size, came_with_start=self.came_with_start)

    def give_back(self, run: Run, stage: Stage, ctx: DecisionContext) -> None:
        """Make the taken signal unread again. The next `progress.advance` offers it to the other waits."""
        if signal := self.release(stage):
            run.unread.add(mark_unread(run, signal, ctx))
            run.returned_signals.append(signal.name)
            self.given_back = signal.number
            ctx.touch(run, stage)


def taken_by(stage: Stage) -> int | None:
    """Return the number of the signal that a stage of any kind has taken, or None if it has taken none."""
    return stage.kind.taken if isinstance(stage.kind, SignalWaitKind) else None


def mark_unread(run: Run, signal: Signal, ctx: DecisionContext) -> Signal:
    """Count a signal as unread, and return the object from which its row will be written."""
    # If the signal arrived in this transaction, reuse the `Signal` that was recorded then. It has no row yet, and only
    # that object has the sender's id and the time.
    signal = ctx.changes.signals.setdefault((run.id, signal.number), signal)
    signal.unread = True
    run.unread_count += 1
    ctx.touch(run)
    return signal
