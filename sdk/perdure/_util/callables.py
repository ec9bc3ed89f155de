"""Looks through partials, decorators and callable objects to the function that a call reaches."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any


def layers_of(fn: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """The callable itself, then each one that it passes its call on to."""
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
    """Whether a call surely returns a coroutine. A plain decorator may not pass on that of the function below it."""
    for layer in layers_of(fn):
        if inspect.iscoroutinefunction(layer):
            return True
        if inspect.isroutine(layer):
            break
    return False


def bound_keywords(fn: Callable[..., Any]) -> set[str]:
    """The parameters to which a partial has given values by name."""
    return {name for layer in layers_of(fn) if isinstance(layer, partial) for name in layer.keywords}


def needs_an_instance(fn: object) -> bool:
    """Whether this is a method as its class defines it, with nothing yet bound to `self` or `cls`."""
    if not inspect.isfunction(fn):
        return isinstance(fn, classmethod)

    owner = fn.__qualname__.rpartition(".")[0]
    first = next(iter(inspect.signature(fn).parameters.values()), None)
    if not owner or owner.endswith("<locals>") or first is None:
        return False
    # With an annotation, the instance is meant to be the input.
    return first.name in ("self", "cls") and first.annotation is first.empty
