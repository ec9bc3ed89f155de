"""Finds the parameter through which a transaction handler takes its connection or session."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

from perdure._util import callables

# The module of each class that the parameter may have. The async ones need greenlet, so they are not imported here.
_MODULES = {
    "Connection": "sqlalchemy.engine",
    "Session": "sqlalchemy.orm",
    "AsyncConnection": "sqlalchemy.ext.asyncio",
    "AsyncSession": "sqlalchemy.ext.asyncio",
}


class DatabaseParameter(NamedTuple):
    name: str
    is_async: bool
    # The class to instantiate, which may be a subclass such as SQLModel's. It is None for a connection.
    session_class: Any


def find(fn: Callable[..., Any]) -> list[DatabaseParameter]:
    """Return the parameters that are annotated as a connection or a session."""
    found, bound = [], callables.bound_keywords(fn)
    for parameter in inspect.signature(fn).parameters.values():
        kind = _resolve(parameter.annotation, fn)
        bases = {each.__name__ for each in getattr(kind, "__mro__", ()) if _is_from_sqlalchemy(each)}
        if parameter.name not in bound and (name := min(bases & _MODULES.keys(), default=None)):
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise TypeError(f"a transaction's parameter {parameter.name!r} can't be positional-only")
            session_class = kind if name.endswith("Session") else None
            found.append(DatabaseParameter(parameter.name, name.startswith("Async"), session_class))
    return found


def _is_from_sqlalchemy(kind: type) -> bool:
    return kind.__module__.startswith("sqlalchemy.")


def _resolve(annotation: Any, fn: Callable[..., Any]) -> Any:
    with suppress(NameError, TypeError, AttributeError, SyntaxError):
        return callables.resolve_annotation(annotation, fn, include_extras=False)

    # The class may have been imported only under TYPE_CHECKING.
    name = str(annotation).strip("'\"").rpartition(".")[2]
    return getattr(import_module(_MODULES[name]), name) if name in _MODULES else None
