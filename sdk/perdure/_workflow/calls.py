"""The awaitables that become steps. Nothing starts until one is awaited, as with any coroutine."""

from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from perdure import _limits as limits
from perdure._codec import PLAIN, Codec, Packed
from perdure._enums import ErrorCode
from perdure._errors import Failure, InvalidRequest, TooLarge
from perdure._pipeline import Stage, handler_name
from perdure._workflow.loop import current
from perdure.v1 import pipeline_pb2
from perdure.v1 import workflow_pb2 as wire

if TYPE_CHECKING:
    from perdure._workflow.execution import Execution

_HOW_ELSE = "; start it with client.start, or call its plain function, .fn"


def step(
    what: str,
    kind: int,
    target: str,
    stage: Stage,
    output: Codec,
    input_codec: Codec = PLAIN,
    start_run: pipeline_pb2.Pipeline | None = None,
) -> Coroutine[Any, Any, Any]:
    """A mistake in the step is raised here, at the line that made it."""
    execution = current(what)
    _check(stage._message, kind)
    new = wire.NewStep(stage=stage._message, start_run=start_run)
    return _awaitable(execution, kind, target, new, output, input_codec)


def handler_stage(
    handler: str, input: Any, name: str | None = None, reads: Any = None, **options: Any
) -> Stage:
    stage = Stage(name or handler, handler, input, **options)
    if reads is not None:
        stage._message.reads = handler_name(reads)
    return stage


def call_handler(handler: Any, input: Any) -> Coroutine[Any, Any, Any]:
    execution = current(f"calling handler {handler.name!r}", _HOW_ELSE)
    if handler._step is None:
        message = handler_stage(handler.name, None, **handler._step_options)._message
        _check(message, wire.STEP_KIND_HANDLER)
        handler._step = message

    new = wire.NewStep(stage=handler._step)
    if input is not None:
        try:
            new.stage.input_json, new.stage.input_hints = packed = handler._signature.pack_input(input)
            packed.check_size("input")
        except InvalidRequest as error:
            raise _about(new.stage.name, error) from None

    signature = handler._signature
    return _awaitable(execution, wire.STEP_KIND_HANDLER, handler.name, new, signature.output, signature.input)


def _awaitable(
    execution: "Execution", kind: int, target: str, new: wire.NewStep, output: Codec, input_codec: Codec
) -> Coroutine[Any, Any, Any]:
    name = new.stage.name
    # It may be awaited by another task, which does not see the error that this one is handling.
    execution.note_handling(new)

    async def awaited(_call_number: int) -> Any:
        output_json, hints = await execution.ask(kind, target, new, input_codec)
        try:
            return output.decode(output_json, f"the output of {name!r}", hints, rules=execution.rules)
        except InvalidRequest as error:
            raise Failure(str(error), code=ErrorCode.VALIDATION_ERROR) from None

    awaited.__qualname__ = f"step {name}"
    return awaited(execution.next_number())


def _check(spec: pipeline_pb2.Stage, kind: int) -> None:
    try:
        limits.check_name(spec.name, "name")
        Packed(spec.input_json, spec.input_hints).check_size("input")
        limits.check_labels(spec.labels)
        if kind == wire.STEP_KIND_HANDLER:
            limits.check_name(spec.handler, "handler")
            limits.check_attempt_options(spec)
        for wait in (spec.approval, spec.wait_for_signal):
            limits.check_seconds(wait.timeout_seconds, "timeout", zero_allowed=True)
    except InvalidRequest as error:
        raise _about(spec.name, error) from None


def _about(name: str, error: InvalidRequest) -> InvalidRequest:
    kind = TooLarge if isinstance(error, TooLarge) else InvalidRequest
    return kind(f"step {limits.quoted(name)}: {error}")
