"""`perdure.workflow`: what workflow code can do besides awaiting handlers."""

from collections.abc import Coroutine, Mapping, MutableMapping
from contextlib import AbstractContextManager
from datetime import datetime
from logging import Logger
from typing import Any, NoReturn, TypeVar, Unpack, overload
from uuid import UUID

from perdure._client.views import DecisionView
from perdure._definitions.arguments import Duration, optional_seconds
from perdure._definitions.handler import Handler, StepOptions
from perdure._definitions.pipeline import Pipeline, as_pipeline, pipeline_message
from perdure._definitions.stage import HandlerOrName, Stage
from perdure._payloads.codec import PLAIN, codec_for
from perdure._shared import limits, validation
from perdure._workflow.determinism import Unchecked
from perdure._workflow.failures.errors import ContinueAsNew
from perdure._workflow.instance import current
from perdure._workflow.steps import calls
from perdure.v1 import workflow_pb2 as wire

T = TypeVar("T")
Step = Coroutine[Any, Any, T]


class _Workflow:
    """What the code of an `@app.workflow` can do. All of it gives the same answers on every replay."""

    @property
    def run_id(self) -> str:
        """The id of the run."""
        return current("workflow.run_id").state.run_id

    @property
    def scheduled_for(self) -> datetime | None:
        """The tick that started the run, in UTC, if a schedule did."""
        return current("workflow.scheduled_for").state.scheduled_for

    @property
    def values(self) -> MutableMapping[str, Any]:
        """The run's context as it was at the start, with the workflow's own writes, which views then show."""
        return current("workflow.values").state.values

    @property
    def log(self) -> Logger:
        """A standard logger whose lines are stored with the run, and not repeated on replay."""
        return current("workflow.log").state.log

    def now(self) -> datetime:
        """The time of the latest thing that happened to the workflow, in UTC."""
        return current("workflow.now()").state.now

    def random(self) -> float:
        """A number from 0 up to 1. For more, seed a `random.Random` with it."""
        return current("workflow.random()").state.random.random()

    def uuid(self) -> UUID:
        """A version 4 UUID."""
        return UUID(int=current("workflow.uuid()").state.uuids.getrandbits(128), version=4)

    def unchecked(self) -> AbstractContextManager[None]:
        """A `with` block whose use of the clock, randomness and I/O is allowed, and is repeated on every replay."""
        return Unchecked()

    def patched(self, id: str) -> bool:
        """Whether to take the new path of a change. It is False, at every call, in a run that had passed the first."""
        validation.check_name(id, "the patch's id")
        return current("workflow.patched()").state.patched(id)

    def continue_as_new(self, input: Any = None) -> NoReturn:
        """Start the workflow again with this input, under the same run id, with an empty history."""
        packed = current("workflow.continue_as_new()").state.handler._signature.pack_input(input)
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
        """A step for a handler by name, such as one in another language. Its output is converted to `returns`."""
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
        """The payload of the next signal with this name, as `type`. One that does not fit is set aside.

        A timeout raises a `Failure` that is also a `TimeoutError`.
        """
        stage = Stage.wait_for_signal(name, signal=name, timeout=timeout)
        return current("workflow.wait_for_signal()").steps.from_stage(
            wire.STEP_KIND_SIGNAL, name, stage, codec_for(type)
        )

    def approval(
        self, name: str, message: str | None = None, *, timeout: Duration | None = None
    ) -> Step[DecisionView]:
        """Wait for `run.approve(name)`. A rejection or a timeout raises `Failure`."""
        if current("workflow.approval()").rules == 1:
            return _approval_on_await(name, message, timeout)
        return _approval(name, message, timeout)

    @overload
    def start(
        self,
        work: Handler[T, Any],
        input: T = ...,
        *,
        delay: Duration | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> Step[str]: ...
    @overload
    def start(
        self,
        work: Pipeline | str,
        input: Any = None,
        *,
        delay: Duration | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> Step[str]: ...
    def start(
        self,
        work: Pipeline | HandlerOrName,
        input: Any = None,
        *,
        delay: Duration | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> Step[str]:
        """Start a separate run, exactly once, and give its id. That run outlives this one."""
        pipeline = pipeline_message(as_pipeline(work, input), labels)
        pipeline.delay_seconds = optional_seconds(delay, "delay") or 0

        stage = Stage(f"start {pipeline.name}"[: limits.NAME_LENGTH], "")
        if input is not None:
            first = pipeline.stages[0]
            stage._message.input_json, stage._message.input_hints = first.input_json, first.input_hints
        input_codec = work._signature.input if isinstance(work, Handler) else PLAIN
        return current("workflow.start()").steps.from_stage(
            wire.STEP_KIND_START, pipeline.name, stage, PLAIN, input_codec, pipeline
        )


def _approval(name: str, message: str | None, timeout: Duration | None) -> Step[DecisionView]:
    stage = Stage.approval(name, message, timeout=timeout)
    step = current("workflow.approval()").steps.from_stage(wire.STEP_KIND_APPROVAL, name, stage, PLAIN)
    step.convert = lambda output: DecisionView(
        True, output["by"], datetime.fromisoformat(output["at"]), output["comment"], None
    )
    return step


async def _approval_on_await(name: str, message: str | None, timeout: Duration | None) -> DecisionView:
    """Under rules 1 an approval was numbered only once it was awaited, and the order of tasks follows the numbers."""
    return await _approval(name, message, timeout)


workflow = _Workflow()
