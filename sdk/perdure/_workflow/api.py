"""`perdure.workflow`: what workflow code can do besides awaiting handlers."""

from collections.abc import Coroutine, Mapping, MutableMapping
from contextlib import AbstractContextManager
from datetime import datetime
from logging import Logger
from typing import Any, NoReturn, TypeVar, Unpack, overload
from uuid import UUID

from perdure._client.views import DecisionView
from perdure._definitions.arguments import Duration
from perdure._definitions.entity import EntityDefinition
from perdure._definitions.handler import Handler, StepOptions
from perdure._definitions.options import Debounce
from perdure._definitions.pipeline import Pipeline
from perdure._definitions.stage import HandlerOrName, Stage
from perdure._definitions.start_options import (
    OptionsWithoutDebounce,
    StartOptions,
    input_codec,
    start_message,
)
from perdure._payloads.codec import PLAIN, codec_for
from perdure._shared import limits, validation
from perdure._shared.errors import InvalidRequest
from perdure._workflow.determinism import Unchecked
from perdure._workflow.failures.errors import ContinueAsNew
from perdure._workflow.handles import WorkflowEntity, WorkflowRun
from perdure._workflow.instance import current
from perdure._workflow.steps import calls, messages
from perdure._workflow.steps.messages import Message
from perdure.v1 import workflow_pb2 as wire

T = TypeVar("T")
Step = Coroutine[Any, Any, T]


class _Workflow:
    """The functions that the code of an `@app.workflow` can call. Each gives the same answer on every replay."""

    @property
    def run_id(self) -> str:
        """The id of the run."""
        return current("workflow.run_id").state.run_id

    @property
    def key(self) -> str | None:
        """The key that the run was started with, or in an entity's method the entity's key. Otherwise None."""
        return current("workflow.key").state.key

    @property
    def labels(self) -> MutableMapping[str, str]:
        """The run's labels as they were when the workflow started, plus its own changes, which lists filter by."""
        return current("workflow.labels").state.labels

    @property
    def scheduled_for(self) -> datetime | None:
        """If a schedule started the run, the scheduled time in UTC. Otherwise None."""
        return current("workflow.scheduled_for").state.scheduled_for

    @property
    def values(self) -> MutableMapping[str, Any]:
        """The run's context as it was when the workflow started, plus the workflow's own writes, which views show."""
        return current("workflow.values").state.values

    @property
    def log(self) -> Logger:
        """A standard logger whose lines are stored with the run, and not repeated on replay."""
        return current("workflow.log").state.log

    def emit(self, value: Any, stream: str = limits.DEFAULT_STREAM) -> None:
        """Add a chunk to one of the run's streams. It is not a step, and a replay does not repeat it."""
        current("workflow.emit()", "; in a handler, use ctx.emit()").state.emit(value, stream)

    def now(self) -> datetime:
        """Return the time of the workflow's latest event, such as the end of a step, in UTC."""
        return current("workflow.now()").state.now

    def random(self) -> float:
        """Return a random number, at least 0 and below 1. For other distributions, seed a `random.Random` with it."""
        return current("workflow.random()").state.random.random()

    def uuid(self) -> UUID:
        """Return a random (version 4) UUID."""
        return UUID(int=current("workflow.uuid()").state.uuids.getrandbits(128), version=4)

    def unchecked(self) -> AbstractContextManager[None]:
        """Return a context manager in which the code may use the clock, randomness and I/O.

        The block runs again on every replay, so what it does must not affect which steps the workflow takes.
        """
        return Unchecked()

    def patched(self, id: str) -> bool:
        """Return whether to take the new path of a change to the code, as in `if workflow.patched("id"):`.

        This is False in a run that had already passed the first call with this `id` before the change was deployed,
        and True in any other run. Within one run, every call with the same `id` gives the same answer.
        """
        validation.check_name(id, "the patch's id")
        return current("workflow.patched()").state.patched(id)

    def continue_as_new(self, input: Any = None) -> NoReturn:
        """Start the workflow again with this input, under the same run id, with an empty history."""
        handler = current("workflow.continue_as_new()").state.handler
        if isinstance(handler, EntityDefinition):
            raise InvalidRequest(
                "an entity's method cannot continue as new; send the entity another call instead"
            )
        packed = handler._signature.pack_input(input)
        packed.check_size("the input of continue_as_new")
        raise ContinueAsNew(packed)

    @overload
    def call(
        self, handler: str, input: Any = None, *, returns: type[T], **options: Unpack[StepOptions]
    ) -> Step[T]: ...
    @overload
    def call(
        self, handler: str, input: Any = None, *, returns: Any = Any, **options: Unpack[StepOptions]
    ) -> Step[Any]: ...
    def call(self, handler: str, input: Any = None, *, returns: Any = Any, **options: Any) -> Step[Any]:
        """Make a step that calls a handler by name, such as one in another language.

        The step's output is converted to the type `returns`. `StepOptions` describes the options.
        """
        stage = calls.handler_stage(handler, input, **options)
        return current("workflow.call()").steps.from_stage(
            wire.STEP_KIND_HANDLER,
            stage.handler,
            stage,
            codec_for(returns),
            compensates=options.get("compensates", True),
        )

    @overload
    def wait_for_signal(self, name: str, type: type[T], *, timeout: Duration | None = None) -> Step[T]: ...
    @overload
    def wait_for_signal(
        self, name: str, type: Any = Any, *, timeout: Duration | None = None
    ) -> Step[Any]: ...
    def wait_for_signal(self, name: str, type: Any = Any, *, timeout: Duration | None = None) -> Step[Any]:
        """Make a step that waits for the next signal with this name, and returns its payload as `type`.

        A signal that does not fit `type` is set aside, and the wait goes on. A timeout raises a `Failure` that is
        also a `TimeoutError`.
        """
        stage = Stage.wait_for_signal(name, signal=name, timeout=timeout)
        steps, codec = current("workflow.wait_for_signal()").steps, codec_for(type)
        stage._message.wait_for_signal.payload_example = codec.example
        return steps.from_stage(wire.STEP_KIND_SIGNAL, name, stage, codec)

    @overload
    def receive(self, name: str, type: type[T], *, timeout: Duration | None = None) -> Step[Message[T]]: ...
    @overload
    def receive(
        self, name: str | Mapping[str, Any], type: Any = Any, *, timeout: Duration | None = None
    ) -> Step[Message[Any]]: ...
    def receive(
        self, name: str | Mapping[str, Any], type: Any = Any, *, timeout: Duration | None = None
    ) -> Step[Message[Any]]:
        """Make a step that waits for the oldest signal or call with this name, and returns it as a `Message`.

        To wait for any of several names, pass a mapping of each name to the type of its payload. A call whose payload
        does not fit is refused, and the wait goes on. The rest is as in `wait_for_signal`.
        """
        if not isinstance(name, str) and not (isinstance(name, Mapping) and type is Any):
            raise InvalidRequest("receive takes a name and a type, or else one mapping of names to types")
        types = {name: type} if isinstance(name, str) else name
        return messages.receive(current("workflow.receive()").steps, types, timeout)

    def approval(
        self, name: str, message: str | None = None, *, timeout: Duration | None = None
    ) -> Step[DecisionView]:
        """Make a step that waits for `run.approve(name)`. A rejection or a timeout raises `Failure`."""
        if current("workflow.approval()").rules == 1:
            return _approval_on_await(name, message, timeout)
        return _approval(name, message, timeout)

    @overload
    def start(self, work: Handler[T, Any], input: T = ..., **options: Unpack[StartOptions]) -> Step[str]: ...
    @overload
    def start(
        self,
        work: Handler[list[T], Any],
        input: T,
        *,
        debounce: Debounce,
        **options: Unpack[OptionsWithoutDebounce],
    ) -> Step[str]: ...
    @overload
    def start(
        self, work: Pipeline | str, input: Any = None, **options: Unpack[StartOptions]
    ) -> Step[str]: ...
    def start(
        self, work: Pipeline | HandlerOrName, input: Any = None, **options: Unpack[StartOptions]
    ) -> Step[str]:
        """Make a step that starts a separate run, exactly once, and returns its id. That run can outlive this one.

        The options are those of `Client.start`.
        """
        pipeline = start_message(work, input, options)
        stage = Stage(f"start {pipeline.name}"[: limits.NAME_LENGTH], "")
        if input is not None:
            first = pipeline.stages[0]
            stage._message.input_json, stage._message.input_hints = first.input_json, first.input_hints
        if pipeline.key or options.get("idempotency_key"):
            stage._message.run_request.start.idempotency_key = options.get("idempotency_key") or ""
        return current("workflow.start()").steps.from_stage(
            wire.STEP_KIND_START, pipeline.name, stage, PLAIN, input_codec(work, options), pipeline
        )

    def get_run(self, id: str) -> WorkflowRun:
        """Return a handle on another run, whose `result`, `signal`, `call` and `cancel` are steps to await."""
        current("workflow.get_run()", "; elsewhere, use client.get_run()")
        return WorkflowRun(id)

    @overload
    def entity(self, entity: type[T], key: str) -> WorkflowEntity[T]: ...
    @overload
    def entity(self, entity: str, key: str) -> WorkflowEntity[Any]: ...
    def entity(self, entity: type | str, key: str) -> Any:
        """Return a handle on an entity, whose `call`, `send`, `state` and `delete` are steps to await."""
        current("workflow.entity()", "; elsewhere, use client.entity()")
        return WorkflowEntity(entity, key)


def _approval(name: str, message: str | None, timeout: Duration | None) -> Step[DecisionView]:
    stage = Stage.approval(name, message, timeout=timeout)
    step = current("workflow.approval()").steps.from_stage(wire.STEP_KIND_APPROVAL, name, stage, PLAIN)
    step.convert = lambda output: DecisionView(
        True, output["by"], datetime.fromisoformat(output["at"]), output["comment"], None
    )
    return step


async def _approval_on_await(name: str, message: str | None, timeout: Duration | None) -> DecisionView:
    """Make the approval's step only when it is awaited, as the first release (workflow rules version 1) did.

    A step gets a number when it is made, and the order of tasks follows those numbers, so old histories need this.
    """
    return await _approval(name, message, timeout)


workflow = _Workflow()
