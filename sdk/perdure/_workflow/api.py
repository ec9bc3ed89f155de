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
    """The functions that the code of an `@app.workflow` can call. Each gives the same answer on every replay."""

    @property
    def run_id(self) -> str:
        """The id of the run."""
        return current("workflow.run_id").state.run_id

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
        return current("workflow.wait_for_signal()").steps.from_stage(
            wire.STEP_KIND_SIGNAL, name, stage, codec_for(type)
        )

    def approval(
        self, name: str, message: str | None = None, *, timeout: Duration | None = None
    ) -> Step[DecisionView]:
        """Make a step that waits for `run.approve(name)`. A rejection or a timeout raises `Failure`."""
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
        """Make a step that starts a separate run, exactly once, and returns its id. That run can outlive this one."""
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
    """Make the approval's step only when it is awaited, as the first release (workflow rules version 1) did.

    A step gets a number when it is made, and the order of tasks follows those numbers, so old histories need this.
    """
    return await _approval(name, message, timeout)


workflow = _Workflow()
