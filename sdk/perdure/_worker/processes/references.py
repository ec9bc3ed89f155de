"""Pickles functions and apps as references to global names, which a child process resolves by importing modules."""

import inspect
import io
import pickle
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from perdure._app.app import App
from perdure._database.handler import TransactionHandler
from perdure._definitions.handler import Handler
from perdure._worker.processes.imports import Source


class Unreachable(Exception):
    """A child process could not get this object. The message says why."""


def reference_to(value: object) -> bytes:
    """Return what `pickle.loads` turns into the same value in a child process, or raise `Unreachable`."""
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(value)
    except Unreachable:
        raise
    except Exception as error:
        raise Unreachable(f"it holds something that can't be pickled ({error})") from None
    return buffer.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, App):
            return _look_up, _name_of_app(value)
        if isinstance(value, TransactionHandler):
            return _look_up, _name_of_transaction(value)
        if isinstance(value, type) or inspect.isfunction(value) or _is_wrapper(value):
            module = value.__module__ or ""
            if (
                module.partition(".")[0] not in ("perdure", *sys.stdlib_module_names)
                or "<" in value.__qualname__
            ):
                return _look_up, _name_of_definition(value)
        return NotImplemented


def _is_wrapper(value: Any) -> bool:
    """Return whether this is an object that a decorator such as `functools.cache` has put in a function's place."""
    return (
        not inspect.ismethod(value)
        and {"__wrapped__", "__qualname__"} <= getattr(value, "__dict__", {}).keys()
    )


def _name_of_definition(value: Any) -> tuple[Source, str]:
    name = value.__qualname__
    if value.__name__ == "<lambda>":
        raise Unreachable("it is a lambda")
    if "<locals>" in name:
        raise Unreachable(f"{name!r} is defined inside a function")
    if (source := Source.of(value.__module__)) is None:
        raise Unreachable(f"{name!r} is not defined in a file, but in a notebook's cell or at a prompt")

    found = _follow(sys.modules[source.name], name)
    # `@app.handler` leaves a `Handler` under the function's name.
    if isinstance(found, Handler) and found.fn is value:
        return source, f"{name}.fn"
    if found is not value:
        raise Unreachable(f"the name {name!r} in module {source.name!r} refers to something else")
    return source, name


def _name_of_transaction(handler: TransactionHandler) -> tuple[Source, str]:
    if hasattr(handler.fn, "__qualname__"):
        source, name = _name_of_definition(handler.fn)
        if name.endswith(".fn"):
            return source, name.removesuffix(".fn")
    raise Unreachable("it was not defined with the decorator @app.transaction")


def _name_of_app(app: App) -> tuple[Source, str]:
    # A module is listed before the modules that import it. The script is the last resort.
    for module_name, module in sorted(sys.modules.copy().items(), key=lambda item: "main__" in item[0]):
        if type(module) is ModuleType:
            for name, value in vars(module).copy().items():
                # The copy of an app that has overrides shares this list with the original.
                is_same = issubclass(type(value), App) and value._workers is app._workers
                if is_same and (source := Source.of(module_name)):
                    return source, name
    raise Unreachable("its app is not a global of a module")


def _follow(start: object, path: str) -> Any:
    for name in path.split("."):
        start = getattr(start, name, None)
    return start


def _look_up(source: Source, path: str) -> Callable[..., Any]:
    found: Callable[..., Any] | None = _follow(source.load(), path)
    if found is None:
        raise Unreachable(
            f"importing {source.file} does not define {path.removesuffix('.fn')!r}; "
            'define it at the top level, outside `if __name__ == "__main__":`'
        )
    return found
