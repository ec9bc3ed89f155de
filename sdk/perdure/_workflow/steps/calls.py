"""The awaitables that become steps. As with any coroutine, a step does not start until it is awaited."""

import sys
from collections.abc import Callable, Coroutine, Generator
from dataclasses import dataclass
from enum import Enum
from types import FrameType
from typing import Any

from perdure._definitions.handler import Handler
from perdure._definitions.stage import Stage, handler_name
from perdure._payloads.codec import PLAIN, Codec, Packed
from perdure._shared import limits, run_requests, truncation, validation
from perdure._shared.enums import ErrorCode
from perdure._shared.errors import Failure, InvalidRequest, TooLarge
from perdure._workflow.failures import errors
from perdure._workflow.failures.compensation import CompensationTracker
from perdure._workflow.history.pending_steps import EXTERNAL_WAITS
from perdure._workflow.state import WorkflowState
from perdure._workflow.steps.open_steps import OpenSteps
from perdure._workflow.steps.unawaited import UnawaitedSteps
from perdure.v1 import pipeline_pb2
from perdure.v1 import workflow_pb2 as wire
from perdure.v1.run_request_pb2 import RunRequest


@dataclass(slots=True)
class StepFactory:
    """Makes the steps of one workflow instance, and gives them access to the parts of the instance that they need."""

    state: WorkflowState
    open_steps: OpenSteps
    unawaited: UnawaitedSteps
    compensation: CompensationTracker

    def from_stage(
        self,
        kind: int,
        target: str,
        stage: Stage,
        output: Codec,
        input_codec: Codec = PLAIN,
        start_run: pipeline_pb2.Pipeline | None = None,
        *,
        compensates: bool = True,
    ) -> "Step":
        """Make a step for `stage`. An invalid stage raises `InvalidRequest` now, at the line that made it."""
        check_stage(stage._message, kind)
        new = wire.NewStep(stage=stage._message, start_run=start_run, undoes_nothing=not compensates)
        # A handler that is called by name may be a workflow, which may return a signal that it has received.
        may_hold_signals = kind in (wire.STEP_KIND_SIGNAL, wire.STEP_KIND_HANDLER)
        return Step(self, kind, target, new, output, input_codec, may_hold_signals=may_hold_signals)

    def request(
        self, name: str, request: RunRequest, input: Packed, output: Codec, input_codec: Codec = PLAIN
    ) -> "Step":
        """Make a step that asks something of another run or of an entity."""
        run_requests.check(request)
        stage = pipeline_pb2.Stage(
            name=name[: limits.NAME_LENGTH],
            run_request=request,
            input_json=input.json,
            input_hints=input.hints,
        )
        check_stage(stage, wire.STEP_KIND_REQUEST)
        new = wire.NewStep(stage=stage, undoes_nothing=run_requests.only_reads(request))
        return Step(self, wire.STEP_KIND_REQUEST, run_requests.describe(request), new, output, input_codec)

    def call_handler(self, handler: Handler[Any, Any], input: Any) -> "Step":
        """Make the step for `handler(input)`. The stage's definition is checked once, and cached on the handler."""
        if handler._step is None:
            message = handler_stage(handler.name, None, **handler._step_options)._message
            # If the code names a queue, any function there may run the step, so the step asks for no origin.
            if handler._origin.is_served and not message.queue:
                message.origin = handler._origin.digest
            message.queue = message.queue or handler._offer.queue
            check_stage(message, wire.STEP_KIND_HANDLER)
            handler._step = message

        new, signature = wire.NewStep(stage=handler._step), handler._signature
        if not handler._step_options.get("compensates", True):
            new.undoes_nothing = True
        if input is not None:
            try:
                new.stage.input_json, new.stage.input_hints = packed = signature.pack_input(input)
                packed.check_size("input")
            except InvalidRequest as error:
                raise _about(new.stage.name, error) from None

        return Step(
            self,
            wire.STEP_KIND_HANDLER,
            handler.name,
            new,
            signature.output,
            signature.input,
            may_hold_signals=handler._offer.workflow,
        )


class Step(Coroutine[Any, Any, Any]):
    """A coroutine that runs one step. Unlike a native coroutine, it can tell when the code forgets to await it."""

    def __init__(
        self,
        factory: StepFactory,
        kind: int,
        target: str,
        new: wire.NewStep,
        output: Codec,
        input_codec: Codec = PLAIN,
        *,
        may_hold_signals: bool = False,
    ) -> None:
        self._factory = factory
        self._state = state = factory.state
        self._kind, self._target, self._new = kind, target, new
        self._output, self._input_codec = output, input_codec
        self._may_hold_signals = may_hold_signals
        self._coroutine: Coroutine[Any, Any, Any] | None = None
        self.convert: Callable[[Any], Any] | None = None
        self.is_wait = kind in EXTERNAL_WAITS
        self.__qualname__ = f"step {new.stage.name}"

        self.call_number = next(state.loop.numbers)
        state.check_values(only_if_used=True)
        self._factory.open_steps.prepare(new, kind, target)
        if state.rules > 1:
            what = f"step {new.stage.name!r}"
            self._factory.unawaited.note_call(self.call_number, what, _users_frame())

    def __await__(self) -> Generator[Any, None, Any]:
        return self._begun().__await__()

    def send(self, value: Any) -> Any:
        return self._begun().send(value)

    def throw(self, *error: Any) -> Any:
        return self._begun().throw(*error)

    def close(self) -> None:
        self._begun().close()

    def __bool__(self) -> bool:
        self._refuse_use_as_result()
        return True

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str | int | float | dict | list | Enum):
            self._refuse_use_as_result()
        return self is other

    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> Any:
        """Forward the `cr_` attributes, for libraries that inspect a task's coroutine."""
        if name.startswith("cr_") and self._coroutine is not None:
            return getattr(self._coroutine, name)
        raise AttributeError(f"{self.__qualname__} has no attribute {name!r}; await it to get its result")

    def __del__(self) -> None:
        if self._coroutine is None:
            self._factory.unawaited.note_drop(self.call_number, sys._getframe().f_back)

    def _refuse_use_as_result(self) -> None:
        """Fail the workflow if the code tests or compares a step that it has not awaited, as in `if approved():`."""
        unawaited = self._factory.unawaited
        if (call := unawaited.calls.get(self.call_number)) is not None:
            unawaited.note_discarded(call)
            raise call.failure()

    def _begun(self) -> Coroutine[Any, Any, Any]:
        if self._coroutine is None:
            self._factory.unawaited.calls.pop(self.call_number, None)
            self._coroutine = self._run()
        return self._coroutine

    async def _run(self) -> Any:
        """Start the step and return its output. After an invalid signal, wait again for the rest of the timeout."""
        state, new = self._state, self._new
        began_at = state.loop.elapsed
        while True:
            ended = await self._factory.open_steps.start(self._kind, self._target, new, self._input_codec)
            if not self._was_set_aside(ended):
                if ended.HasField("error"):
                    self._factory.unawaited.note_interruption()
                    raise errors.step_failure(ended.error, self._factory.compensation.here(), state.rules)
                try:
                    return await self._read(ended)
                except _InvalidOutput as invalid:
                    await self._refuse(ended, str(invalid))
            new = _with_time_left(self._new, state.loop.elapsed - began_at)
            new.place += f"+{ended.step}"

    def _was_set_aside(self, ended: wire.HistoryEntry.StepEnded) -> bool:
        return self._kind == wire.STEP_KIND_SIGNAL and ended.error.code == ErrorCode.VALIDATION_ERROR

    async def _read(self, ended: wire.HistoryEntry.StepEnded) -> Any:
        state, payload = self._state, Packed(ended.output_json, ended.output_hints)
        is_signal = self._kind == wire.STEP_KIND_SIGNAL
        source, codec = self._reader_of(ended)
        field = "payload" if is_signal and state.rules > 1 else f"the output of {self._new.stage.name!r}"
        try:
            value = codec.decode(payload.json, field, payload.hints, rules=state.rules)
        except InvalidRequest as error:
            if state.rules == 1:
                raise Failure(str(error), code=ErrorCode.VALIDATION_ERROR) from None
            raise _InvalidOutput(error) from None

        what = f"what step {self._new.stage.name!r} completed with"
        await state.refuse_renamed_fields(what, source, codec, payload, value)
        state.keep_defaults(codec, payload, value)
        if self._may_hold_signals and state.rules > 1 and (task := state.loop.current_task):
            task.note_forwarding(ended.step)
        return self._result(ended, value)

    def _reader_of(self, ended: wire.HistoryEntry.StepEnded) -> tuple[str, Codec]:
        """Return the name of where the output came from, and the codec to read it with."""
        return self._target, self._output

    def _result(self, ended: wire.HistoryEntry.StepEnded, value: Any) -> Any:
        return value if self.convert is None else self.convert(value)

    async def _refuse(self, ended: wire.HistoryEntry.StepEnded, reason: str) -> None:
        """Handle an output that does not fit its annotation.

        A signal that has just arrived is set aside, so that no wait receives it. Any other output, including
        a signal that is being replayed, is already a part of the history, so the workflow stalls until its
        code is corrected.
        """
        state = self._state
        if self._kind == wire.STEP_KIND_SIGNAL and not state.is_replaying:
            state.output.refused_signals.append(wire.RefusedSignal(step=ended.step, reason=reason))
            what = "call %r was refused" if ended.call else "signal %r was set aside"
            state.log.warning(f"a {what}: %s", ended.signal or self._target, reason)
            return

        state.stall(
            f"cannot read what step {self._new.stage.name!r} completed with: {reason}; "
            "change the annotation so that it fits, for example by giving a new field a default"
        )
        await state.loop.create_future()


class _InvalidOutput(Exception):
    """A step's output does not fit its annotation."""


def handler_stage(
    handler: str,
    input: Any,
    name: str | None = None,
    reads: Any = None,
    compensates: bool = True,
    **options: Any,
) -> Stage:
    """Make a step's stage from its `StepOptions`. `compensates` is ignored here, since it is a field of `NewStep`."""
    stage = Stage(name or handler, handler, input, **options)
    if reads is not None:
        stage._message.reads = handler_name(reads)
    return stage


def _users_frame() -> FrameType:
    """Return the nearest frame outside Perdure, which is the line that made the step."""
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("perdure."):
        frame = frame.f_back
    return frame


def _with_time_left(wait: wire.NewStep, waited: float) -> wire.NewStep:
    again = wire.NewStep()
    again.CopyFrom(wait)
    if (signal := again.stage.wait_for_signal).HasField("timeout_seconds"):
        signal.timeout_seconds = max(signal.timeout_seconds - waited, 0)
    return again


def check_stage(spec: pipeline_pb2.Stage, kind: int) -> None:
    try:
        validation.check_name(spec.name, "name")
        Packed(spec.input_json, spec.input_hints).check_size("input")
        validation.check_labels(spec.labels)
        if kind == wire.STEP_KIND_HANDLER:
            validation.check_name(spec.handler, "handler")
            validation.check_attempt_options(spec)
        for wait in (spec.approval, spec.wait_for_signal):
            validation.check_seconds(wait.timeout_seconds, "timeout", zero_allowed=True)
    except InvalidRequest as error:
        raise _about(spec.name, error) from None


def _about(name: str, error: InvalidRequest) -> InvalidRequest:
    kind = TooLarge if isinstance(error, TooLarge) else InvalidRequest
    return kind(f"step {truncation.quoted(name)}: {error}")
