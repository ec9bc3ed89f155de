"""A function that stages can name, and what its signature says of its payloads."""

import asyncio
import copy
import inspect
import typing
from collections.abc import Callable, Coroutine, Iterable, Mapping
from functools import cached_property, reduce
from operator import or_
from types import SimpleNamespace, UnionType
from typing import Any, Generic, TypeVar, Unpack

from typing_extensions import TypedDict

from perdure._definitions.options import (
    AwaitApproval,
    Duration,
    Poll,
    Retry,
    attempt_options,
    names,
    whole_number,
)
from perdure._payloads.codec import PLAIN, Codec, Packed
from perdure._shared import limits, validation
from perdure._shared.errors import InvalidRequest, UnfitInput
from perdure._util import callables
from perdure.v1.pipeline_pb2 import Stage
from perdure.v1.worker_service_pb2 import HandlerOffer

Input = TypeVar("Input", contravariant=True)
Output = TypeVar("Output", covariant=True)

_EMPTY = inspect.Parameter.empty


class _Decision(TypedDict):
    approved: bool
    by: str | None
    at: str
    comment: str | None


class StepOptions(TypedDict, total=False):
    """A step's options. `name` is its stage's, by default the handler's.

    With `reads`, its `ctx.outputs` are those of the workflow's earlier steps of that handler. With
    `compensates=False`, a step that follows a failure, such as an alert, does not make a retry start afresh.
    """

    name: str | None
    reads: "Handler[Any, Any] | str | None"
    compensates: bool
    timeout: Duration | None
    progress_timeout: Duration | None
    retry: Retry | None
    poll: Poll | None
    priority: int | None
    labels: Mapping[str, str] | None


class Handler(Generic[Input, Output]):
    """What `@app.handler` or `@app.workflow` makes of a function.

    `fn` is the plain function, and `name` is what stages call it. Inside a workflow, call it and await the
    result, which makes a durable step.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        name: str | None = None,
        timeout: Duration | None = None,
        progress_timeout: Duration | None = None,
        retry: Retry | None = None,
        poll: Poll | None = None,
        slots: int | None = None,
        retired_patches: Iterable[str] = (),
        is_workflow: bool = False,
    ) -> None:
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
        self.slots = slots
        self.__doc__ = fn.__doc__

        try:
            validation.check_name(self.name, "name")
            self._offer = HandlerOffer(
                name=self.name,
                workflow=is_workflow,
                workflow_rules=limits.WORKFLOW_RULES if is_workflow else None,
                **attempt_options(timeout, progress_timeout, retry, poll),
            )
            validation.check_attempt_options(self._offer)
            self._retired_patches = frozenset(names(retired_patches, "retired_patches"))
            if slots is not None and whole_number(slots, "slots") < 1:
                raise InvalidRequest(f"slots must be at least 1, not {slots}")
        except InvalidRequest as error:
            raise InvalidRequest(f"handler {self.name!r}: {error}") from None

        self._signature = Signature(fn, self.name)
        self._step_options: StepOptions = {}
        # Its definition as a step, once it has been called as one.
        self._step: Stage | None = None
        if is_workflow and not self._signature.is_async:
            raise TypeError(
                f"workflow {self.name!r} must be an async def; a plain function can be an @app.handler"
            )
        if is_workflow and self._signature.takes_context:
            raise TypeError(f"workflow {self.name!r} takes no Context; use perdure.workflow instead")

    def __call__(self, input: Input = None) -> Coroutine[Any, Any, Output]:  # type: ignore[assignment]
        """A step of the calling workflow. If it fails, the await raises `Failure`."""
        # The steps are built from stages, which are built from handlers.
        import perdure._workflow.steps.calls as calls

        return calls.call_handler(self, input)

    def options(self, **options: Unpack[StepOptions]) -> "Handler[Input, Output]":
        """For calling it as a step with a stage's options, as in `await ship.options(retry=Retry(9))(order)`."""
        changed = copy.copy(self)
        changed._step_options, changed._step = self._step_options | options, None
        return changed

    def __repr__(self) -> str:
        return f"<Handler {self.name!r}>"

    def _with_function(self, fn: Callable[..., Any]) -> "Handler[Any, Any]":
        """The same name and options, for a stand-in."""
        changed = copy.copy(self)
        changed.fn, changed._signature = fn, Signature(fn, self.name, stands_in_for=self._signature)
        # Only an async function can stand in for a workflow as a workflow.
        changed._offer = copy.copy(self._offer)
        changed._offer.workflow &= changed._signature.is_async and not changed._signature.takes_context
        return changed


class Signature:
    """A handler takes an input, a context, both or neither."""

    def __init__(self, fn: Callable[..., Any], name: str, stands_in_for: "Signature | None" = None) -> None:
        called = next(filter(inspect.isroutine, callables.layers_of(fn)), fn)
        if inspect.isgeneratorfunction(called) or inspect.isasyncgenfunction(called):
            raise TypeError(f"handler {name!r} is a generator; it must return its output")

        self.is_async = callables.is_async(fn)
        self._fn = fn
        self._name = name
        self._original = stands_in_for
        self._signature = inspect.signature(fn)
        # A mock takes anything, so it is given what the original would be.
        first = next(iter(self._signature.parameters.values()), None)
        if stands_in_for and first is not None and first.kind is first.VAR_POSITIONAL:
            self._fn, self._signature = stands_in_for._fn, stands_in_for._signature

        bound = callables.bound_keywords(self._fn)
        named = [
            p
            for p in self._signature.parameters.values()
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in bound
        ]
        self._context = next((p for p in named if _is_context(p)), None)
        inputs = [p for p in named if p is not self._context]
        self._input = inputs[0] if inputs else None
        self._positional = [(p.name, p.default) for p in named if p.kind <= p.POSITIONAL_OR_KEYWORD]
        if any(p.default is _EMPTY for p in inputs[1:]):
            raise TypeError(
                f"handler {name!r} has too many parameters: it may take one input and one Context. "
                "Put several values in one model, dataclass or dict."
            )

    @property
    def takes_context(self) -> bool:
        return self._context is not None

    @property
    def takes_input(self) -> bool:
        return self._input is not None

    # Annotations are read on first use, so that they may name what is defined further down the module.
    @cached_property
    def input(self) -> Codec:
        annotation = _EMPTY if self._input is None else self._input.annotation
        return self._original.input if annotation is _EMPTY and self._original else self._codec(annotation)

    @cached_property
    def output(self) -> Codec:
        return self._codec(self._signature.return_annotation)

    def pack_input(self, value: Any) -> Packed:
        """An input for this handler. None stands for no input, which is empty."""
        if value is None:
            return Packed("")
        try:
            # Code that replays a history of the first release must be able to send all that it sent then.
            codec = self.input if _rules_in_force() > 1 else PLAIN
        except InvalidRequest:
            # The annotation may name a class that is defined later. The worker reports one that is wrong.
            codec = PLAIN
        return codec.pack_input(value, "input")

    def bind(
        self, input_json: str, context: object, hints: str = "", *, rules: int = limits.WORKFLOW_RULES
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments for one call. An input that does not fit raises `InvalidRequest`."""
        given = {}
        if self._context is not None:
            given[self._context.name] = context
        if self._input is not None:
            uses_default = not input_json and self._input.default is not _EMPTY
            given[self._input.name] = (
                self._input.default if uses_default else self._read_input(input_json or "null", hints, rules)
            )

        return [given.pop(name, default) for name, default in self._positional], given

    def _read_input(self, text: str, hints: str, rules: int) -> Any:
        codec = self.input
        try:
            return codec.decode(text, "input", hints, rules=rules)
        except InvalidRequest as error:
            raise UnfitInput(str(error)) from None

    def _codec(self, annotation: Any) -> Codec:
        if annotation is _EMPTY:
            return Codec()

        # Only this annotation is resolved, so `Context` may be imported for type checking alone.
        holder = SimpleNamespace(__annotations__={"payload": annotation})
        module_names = getattr(callables.innermost(self._fn), "__globals__", {})
        try:
            resolved = typing.get_type_hints(holder, module_names, include_extras=True)["payload"]
            return Codec(_payload_type(resolved))
        except (NameError, TypeError) as error:
            reason = str(error).partition(". ")[0]
            raise InvalidRequest(
                f"handler {self._name!r}: cannot convert JSON by {annotation!r}: {reason}"
            ) from None


def _rules_in_force() -> int:
    """The version of the rules of the workflow whose code is running, or else the newest."""
    execution = getattr(asyncio._get_running_loop(), "execution", None)
    return limits.WORKFLOW_RULES if execution is None else int(execution.rules)


def _payload_type(annotation: Any) -> Any:
    """An approval's output is its decision, which is plain JSON."""
    if annotation in (typing.NoReturn, typing.Never, AwaitApproval):
        return Any

    members = typing.get_args(annotation)
    if typing.get_origin(annotation) in (typing.Union, UnionType) and AwaitApproval in members:
        others = [each for each in members if each is not AwaitApproval]
        return reduce(or_, [*others, _Decision])
    return annotation


def _is_context(parameter: inspect.Parameter) -> bool:
    annotation = parameter.annotation
    if isinstance(annotation, str):
        return parameter.name == "ctx" or annotation.strip("'\"") in ("Context", "perdure.Context")
    return parameter.name == "ctx" or getattr(annotation, "__module__", "") == "perdure._context.context"
