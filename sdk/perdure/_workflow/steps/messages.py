"""`workflow.receive`: a wait for a signal or a call, and the `Message` through which the code answers."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from perdure._definitions.arguments import Duration
from perdure._definitions.stage import Stage
from perdure._payloads.codec import PLAIN, Codec, Packed, codec_for
from perdure._shared import limits, step_identity, validation
from perdure._shared.errors import Failure, InvalidRequest
from perdure._workflow.state import WorkflowState
from perdure._workflow.steps.calls import Step, StepFactory, check_stage
from perdure.v1 import workflow_pb2 as wire

T = TypeVar("T", covariant=True)


class Message(Generic[T]):
    """A signal or a call that `workflow.receive` has taken, with its `name` and its `payload`.

    A call gets its answer once the turn that gave it is stored. Answering a signal does nothing.
    """

    def __init__(
        self, name: str, payload: T, ended: wire.HistoryEntry.StepEnded, state: WorkflowState
    ) -> None:
        self.name, self.payload = name, payload
        self._step, self._is_call, self._is_open = ended.step, ended.call, ended.call_is_open
        self._state = state
        self._is_answered = False

    def __repr__(self) -> str:
        return f"<Message {self.name!r}>"

    def reply(self, value: Any = None) -> None:
        """Make the caller's `run.call` return this value."""
        packed = PLAIN.pack(value, "the reply")
        packed.check_size("the reply")
        self._answer(packed)

    def refuse(self, failure: Failure) -> None:
        """Make the caller's `run.call` raise this failure. The workflow goes on."""
        if not isinstance(failure, Failure):
            raise InvalidRequest(
                f"refuse takes a Failure, such as Failure('sold out'), not {type(failure).__name__}"
            )
        self._answer(failure)

    def _answer(self, answer: Packed | Failure) -> None:
        state = self._state
        # The code has now used the message, even if nothing reads the result of its task.
        if (task := state.loop.current_task) and task.forwarded_step == self._step:
            task.forwarded_step = None

        if self._is_call and self._is_answered:
            state.log.warning("call %r was answered twice, and its first answer stands", self.name)
        elif self._is_open:
            # This holds during a replay too, since a deploy may have moved the answer to an earlier point.
            state.output.answers[self._step] = answer
        self._is_answered = True


def receive(factory: StepFactory, types: Mapping[str, Any], timeout: Duration | None) -> Step:
    """Make the step that waits for any of these names. `types` has the type of each one's payload."""
    if not types:
        raise InvalidRequest("receive needs at least one name")
    validation.check_count(len(types), limits.SIGNAL_NAMES, "the names of one receive")
    for name in types:
        validation.check_name(name, "receive: a name")

    first, *others = sorted(types)
    stage = Stage.wait_for_signal(
        step_identity.signal_target(types)[: limits.NAME_LENGTH], signal=first, timeout=timeout
    )
    stage._message.wait_for_signal.other_signals.extend(others)
    codecs = {name: codec_for(each) for name, each in types.items()}
    stage._message.wait_for_signal.payload_example = codecs[first].example
    check_stage(stage._message, wire.STEP_KIND_SIGNAL)
    return _Receive(factory, wire.NewStep(stage=stage._message), codecs)


class _Receive(Step):
    def __init__(self, factory: StepFactory, new: wire.NewStep, codecs: Mapping[str, Codec]) -> None:
        target = step_identity.signal_target(codecs)
        super().__init__(factory, wire.STEP_KIND_SIGNAL, target, new, PLAIN, may_hold_signals=True)
        self._codecs = codecs

    def _reader_of(self, ended: wire.HistoryEntry.StepEnded) -> tuple[str, Codec]:
        name = ended.signal or self._target
        return name, self._codecs[name]

    def _result(self, ended: wire.HistoryEntry.StepEnded, value: Any) -> Message[Any]:
        return Message(ended.signal or self._target, value, ended, self._state)
