"""`Handler`: a function that stages can call by name, with its default options."""

import copy
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Generic, Literal, TypeVar, Unpack

from perdure._definitions import process_option
from perdure._definitions.arguments import at_least_one, flag, names
from perdure._definitions.origin import Origin
from perdure._definitions.signature import Signature
from perdure._definitions.stage_options import (
    AttemptOptions,
    CallOptions,
    message_fields,
    refuse_unknown,
    shows_keywords,
)
from perdure._shared import limits, validation
from perdure._shared.errors import InvalidRequest
from perdure._util import callables, running_workflow
from perdure.v1.pipeline_pb2 import Stage
from perdure.v1.worker_service_pb2 import HandlerOffer

Input = TypeVar("Input", contravariant=True)
Output = TypeVar("Output", covariant=True)

_OUTSIDE_WORKFLOW_HINT = "; start it with client.start, or call its plain function, .fn"


class StepOptions(CallOptions, total=False):
    """The options of a workflow's step. Most mean the same as in `Stage`.

    - `name` is the name of the step's stage. The default is the handler's name.
    - `reads` names a handler. This step's `ctx.outputs` are then the outputs of the workflow's earlier steps that
      called that handler.
    - `compensates=False` says that a step which follows a failure, such as an alert, undoes no work. A retry of the
      workflow then goes on from the failure instead of starting afresh.
    """

    name: str | None
    reads: "Handler[Any, Any] | str | None"
    compensates: bool


class Handler(Generic[Input, Output]):
    """A function that was registered with `@app.handler` or `@app.workflow`.

    `name` is what stages call the handler, and `fn` is the undecorated function. Inside a workflow, `await
    handler(input)` runs the handler as a durable step.
    """

    @shows_keywords(AttemptOptions)
    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        name: str | None = None,
        slots: int | None = None,
        process: bool = False,
        retired_patches: Iterable[str] = (),
        version: int = 1,
        on_error: Literal["fail", "stall"] = "fail",
        is_workflow: bool = False,
        **options: Unpack[AttemptOptions],
    ) -> None:
        refuse_unknown(options, AttemptOptions, "Handler.__init__")
        if callables.needs_an_instance(fn):
            owner, _, method = fn.__qualname__.rpartition("<locals>.")[2].rpartition(".")
            remedy = f"app.{'workflow' if is_workflow else 'handler'}({owner}().{method})"
            raise TypeError(
                f"{owner}.{method} is a method, and a worker has no instance to call it on. "
                f"Remove the decorator, and register the method of an instance: {remedy}"
            )
        if not callable(fn):
            raise TypeError(f"a handler must be a function; to name one, write @app.handler(name={fn!r})")

        if name is None and not hasattr(fn, "__name__"):
            raise InvalidRequest(
                f"a {type(fn).__name__} has no name of its own, so write app.handler(name=...)(fn)"
            )

        self.fn = fn
        self.name: str = fn.__name__ if name is None else name
        self.slots = process_option.default_slots() if process and slots is None else slots
        self.version = version
        self._stalls_on_error = on_error == "stall"
        self.__doc__ = fn.__doc__

        try:
            validation.check_name(self.name, "name")
            self.process = flag(process, "process")
            _check_workflow_options(version, on_error, is_workflow)
            self._offer = HandlerOffer(
                name=self.name,
                workflow=is_workflow,
                workflow_rules=limits.WORKFLOW_RULES if is_workflow else None,
                local_steps=is_workflow,
                version=version if version > 1 else None,
                **message_fields(options),
            )
            validation.check_attempt_options(self._offer)
            self._retired_patches = frozenset(names(retired_patches, "retired_patches"))
            if slots is not None:
                at_least_one(slots, "slots")
        except InvalidRequest as error:
            raise InvalidRequest(f"handler {self.name!r}: {error}") from None

        self._signature = Signature(fn, self.name)
        self._origin = Origin(fn)
        self._step_options: StepOptions = {}
        # A cached template of the stage that a workflow creates when it calls this handler. It has no input,
        # and is built at the first such call.
        self._step: Stage | None = None
        if process:
            process_option.check(self.name, fn, is_workflow)
        if is_workflow and not self._signature.is_async:
            raise TypeError(
                f"workflow {self.name!r} must be an async def; a plain function can be an @app.handler"
            )
        if is_workflow and self._signature.takes_context:
            raise TypeError(f"workflow {self.name!r} takes no Context; use perdure.workflow instead")

    def __call__(self, input: Input = None) -> Coroutine[Any, Any, Output]:  # type: ignore[assignment]
        """Make a step of the calling workflow, which starts when it is awaited. A failed step raises `Failure`."""
        workflow = running_workflow.require(f"calling handler {self.name!r}", _OUTSIDE_WORKFLOW_HINT)
        return workflow.call_handler(self, input)

    def options(self, **options: Unpack[StepOptions]) -> "Handler[Input, Output]":
        """Return a copy whose steps have these options, as in `await ship.options(retry=Retry(9))(order)`."""
        changed = copy.copy(self)
        changed._step_options, changed._step = self._step_options | options, None
        return changed

    def __repr__(self) -> str:
        return f"<Handler {self.name!r}>"

    def _read_annotations(self) -> None:
        """Raise `InvalidRequest` if an annotation can't be used."""
        _ = self._signature.input, self._signature.output

    def _with_function(self, fn: Callable[..., Any]) -> "Handler[Any, Any]":
        """Return a copy that runs `fn` under the same name and options. Tests use this to override a handler."""
        changed = copy.copy(self)
        changed.fn, changed._signature = fn, Signature(fn, self.name, stands_in_for=self._signature)
        # A replacement runs in the test's own process, where a mock can record its calls.
        changed.process = False
        # The replacement of a workflow runs as a plain handler, unless it is async and takes no `Context`.
        changed._offer = copy.copy(self._offer)
        changed._offer.workflow &= changed._signature.is_async and not changed._signature.takes_context
        return changed


def _check_workflow_options(version: int, on_error: str, is_workflow: bool) -> None:
    at_least_one(version, "version")
    if on_error not in ("fail", "stall"):
        raise InvalidRequest(f"on_error must be 'fail' or 'stall', not {on_error!r}")
    if not is_workflow and (version, on_error) != (1, "fail"):
        raise InvalidRequest(
            "version and on_error are options of a workflow; a handler's next attempt runs its new code"
        )
