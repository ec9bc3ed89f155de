"""The errors that workflow code meets: what a failed step raises, and where each error came from."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from perdure._codec import PLAIN, Packed
from perdure._enums import ErrorCode
from perdure._errors import Failure, type_name
from perdure._workflow.scopes import Scope
from perdure.v1 import run_pb2

_ORIGIN = "_perdure_origin"


class ContinueAsNew(BaseException):
    """Not an `Exception`, so that compensation does not take it for a failure."""

    def __init__(self, input: Packed) -> None:
        super().__init__()
        self.input = input


@dataclass(slots=True)
class Origin:
    """Where the code first met an error. A retry or a rerun goes on from there."""

    entry: int
    scope: Scope
    # The workflow's count of acts when its code could first react to the error. See `Scope.acted_at`.
    known_at: int
    # The code made a step with an effect while it handled the error.
    was_compensated: bool = False

    def note_end_of(self, ended: Scope) -> None:
        """The error has ended this task. What it, or a task between, did after the error was a reaction."""
        for scope in self.scope.lineage():
            self.was_compensated |= scope.acted_at > self.known_at
            if scope is ended:
                return


class Origins:
    def __init__(self) -> None:
        # The entry of the last timer that fired, which a `TimeoutError` is taken to come from.
        self.last_timer_entry = 0

    def of(self, error: BaseException, default: Origin) -> Origin:
        """The origin of this error, or of the one that it stems from. An error that has none gets the default."""
        origin = self._inherited(error, default, set())
        vars(error).setdefault(_ORIGIN, origin)
        return origin

    def _inherited(self, error: BaseException | None, default: Origin, seen: set[int]) -> Origin:
        while error is not None and id(error) not in seen:
            seen.add(id(error))
            if isinstance(origin := getattr(error, _ORIGIN, None), Origin):
                return origin
            if isinstance(error, BaseExceptionGroup):
                members = (self._inherited(each, default, seen) for each in error.exceptions)
                return min(members, key=lambda each: each.entry)
            if isinstance(error, TimeoutError) and self.last_timer_entry:
                return Origin(self.last_timer_entry, default.scope, default.known_at)
            error = error.__cause__ or error.__context__
        return default


def step_failure(error: run_pb2.Error, origin: Origin, rules: int) -> Failure:
    """The handler's own class of `Failure` if this process has it, and for a timeout also a `TimeoutError`."""
    kind: Any = _known_class(error) if rules > 1 else Failure
    if rules > 1 and error.code == ErrorCode.TIMEOUT and not issubclass(kind, TimeoutError):
        kind = _as_timeout(kind)

    # A subclass may take other arguments, so its own `__init__` is not called.
    failure: Failure = kind.__new__(kind)
    Failure.__init__(
        failure,
        error.message,
        code=ErrorCode.__members__.get(error.code, error.code),
        retryable=error.disposition == run_pb2.DISPOSITION_RETRYABLE,
        details=PLAIN.decode(error.details_json or "null", "details"),
    )
    failure._exception_types = tuple(error.exception_types)
    setattr(failure, _ORIGIN, origin)
    return failure


def is_step_failure(error: BaseException) -> bool:
    """Also a group that holds nothing else."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_step_failure, error.exceptions))
    return isinstance(error, Failure) and error._exception_types is not None


def continuation(error: BaseException | None) -> ContinueAsNew | None:
    """Also from inside a task group."""
    while isinstance(error, BaseExceptionGroup):
        found = error.subgroup(ContinueAsNew)
        error = found.exceptions[0] if found else None
    return error if isinstance(error, ContinueAsNew) else None


def error_of(future: "asyncio.Future[object]") -> BaseException | None:
    """What an ended future raised, without marking it as taken."""
    return asyncio.CancelledError() if asyncio.Future.cancelled(future) else future._exception


def _known_class(error: run_pb2.Error) -> type[Failure]:
    """No module is imported for this. A script's classes have another module's name in a worker that imports it."""
    loaded = list(_subclasses(Failure)) if error.exception_types else []
    for name in error.exception_types:
        namesakes = [kind for kind in loaded if kind.__name__ == name.rpartition(".")[2]]
        found = [kind for kind in namesakes if type_name(kind) == name] or [
            kind for kind in namesakes if "__main__" in (kind.__module__, name.partition(".")[0])
        ]
        if found:
            return found[-1]
    return Failure


def _subclasses(kind: type[Failure]) -> Iterator[type[Failure]]:
    for subclass in kind.__subclasses__():
        if subclass.__module__ != __name__:
            yield subclass
            yield from _subclasses(subclass)


@lru_cache(maxsize=256)
def _as_timeout(kind: Any) -> type[Failure]:
    return type(kind.__name__, (kind, TimeoutError), {"__module__": __name__})
