"""Looks through partials, decorators and callable objects to the function that a call reaches."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, get_type_hints


def layers_of(fn: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """Yield the callable itself, and then each callable that it passes the call on to."""
    yield fn
    if isinstance(fn, partial):
        yield from layers_of(fn.func)
    elif hasattr(fn, "__wrapped__"):
        yield from layers_of(fn.__wrapped__)
    elif not inspect.isroutine(fn):
        method = fn.__init__ if isinstance(fn, type) else type(fn).__call__  # type: ignore[misc]
        if inspect.isfunction(method):
            yield from layers_of(method)


def innermost(fn: Callable[..., Any]) -> Callable[..., Any]:
    *_, last = layers_of(fn)
    return last


def is_async(fn: Callable[..., Any]) -> bool:
    """Return whether a call is sure to return a coroutine. A plain wrapper of an async function might not."""
    for layer in layers_of(fn):
        if inspect.iscoroutinefunction(layer):
            return True
        if inspect.isroutine(layer):
            break
    return False


def bound_keywords(fn: Callable[..., Any]) -> set[str]:
    """Return the names of the parameters that a `partial` has already given by keyword."""
    return {name for layer in layers_of(fn) if isinstance(layer, partial) for name in layer.keywords}


def resolve_annotation(annotation: Any, fn: Callable[..., Any], *, include_extras: bool) -> Any:
    """Evaluate one of a function's annotations. The others may name what is imported only under TYPE_CHECKING."""
    holder = SimpleNamespace(__annotations__={"it": annotation})
    module_names = getattr(innermost(fn), "__globals__", {})
    return get_type_hints(holder, module_names, include_extras=include_extras)["it"]


def needs_an_instance(fn: object) -> bool:
    """Return whether `fn` is an unbound method, which has no value yet for `self` or `cls`."""
    if not inspect.isfunction(fn):
        return isinstance(fn, classmethod)

    owner = fn.__qualname__.rpartition(".")[0]
    first = next(iter(inspect.signature(fn).parameters.values()), None)
    if not owner or owner.endswith("<locals>") or first is None:
        return False
    # If the first parameter is annotated, the user means the instance to be the handler's input.
    return first.name in ("self", "cls") and first.annotation is first.empty
