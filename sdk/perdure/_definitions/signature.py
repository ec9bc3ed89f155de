"""Reads a handler function's signature: which parameters it takes, and the types of its input and output."""

import inspect
import typing
from collections.abc import Callable
from functools import cached_property, reduce
from operator import or_
from types import UnionType
from typing import Any

from typing_extensions import TypedDict

from perdure._definitions.options import AwaitApproval
from perdure._payloads.codec import PLAIN, Codec, Packed
from perdure._shared import limits
from perdure._shared.errors import InvalidRequest, UnfitInput
from perdure._util import callables, running_workflow

_EMPTY = inspect.Parameter.empty


class _Decision(TypedDict):
    """The output of a stage that waited for approval."""

    approved: bool
    by: str | None
    at: str
    comment: str | None


class Signature:
    """Calls a handler's function with an input, a `Context`, both or neither, and converts its payloads.

    `stands_in_for` is the signature of the handler that `fn` replaces in a test. It supplies the input's type
    if `fn` has no annotation for it, and all the parameters if `fn` takes `*args`, as a mock does.
    """

    def __init__(self, fn: Callable[..., Any], name: str, stands_in_for: "Signature | None" = None) -> None:
        called = next(filter(inspect.isroutine, callables.layers_of(fn)), fn)
        if inspect.isgeneratorfunction(called) or inspect.isasyncgenfunction(called):
            raise TypeError(f"handler {name!r} is a generator; it must return its output")

        self.is_async = callables.is_async(fn)
        self._fn = fn
        self._name = name
        self._original = stands_in_for
        self._signature = inspect.signature(fn)
        # A mock accepts any arguments, so it is given the ones that the original function would get.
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
        """Encode an input for this handler. None means no input, which is sent as an empty string."""
        if value is None:
            return Packed("")
        try:
            # A workflow that began in the first release (workflow rules version 1) did not check inputs
            # against the annotation, and its replay must accept the same inputs.
            codec = self.input if running_workflow.rules_in_force() > 1 else PLAIN
        except InvalidRequest:
            # The annotation may name a class that is not defined yet. If it is really wrong, the worker says so when
            # it starts.
            codec = PLAIN
        return codec.pack_input(value, "input")

    def bind(
        self, input_json: str, context: object, hints: str = "", *, rules: int = limits.WORKFLOW_RULES
    ) -> tuple[list[Any], dict[str, Any]]:
        """Return the positional and keyword arguments for one call. Raise `InvalidRequest` for an invalid input."""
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

        try:
            resolved = callables.resolve_annotation(annotation, self._fn, include_extras=True)
            return Codec(_payload_type(resolved))
        except (NameError, TypeError) as error:
            reason = str(error).partition(". ")[0]
            raise InvalidRequest(
                f"handler {self._name!r}: cannot convert JSON by {annotation!r}: {reason}"
            ) from None


def _payload_type(annotation: Any) -> Any:
    """Return the type of the stored payload. `AwaitApproval` is replaced by the type of the approval's decision."""
    if annotation in (typing.NoReturn, typing.Never, AwaitApproval):
        return Any

    members = typing.get_args(annotation)
    if typing.get_origin(annotation) in (typing.Union, UnionType) and AwaitApproval in members:
        others = [each for each in members if each is not AwaitApproval]
        return reduce(or_, [*others, _Decision])
    return annotation


def _is_context(parameter: inspect.Parameter) -> bool:
    """Return whether a parameter takes the `Context`. This layer may not import that class, so names are compared."""
    annotation = parameter.annotation
    if isinstance(annotation, str):
        return parameter.name == "ctx" or annotation.strip("'\"") in ("Context", "perdure.Context")
    return parameter.name == "ctx" or getattr(annotation, "__module__", "") == "perdure._context.context"
