"""The errors that workflow code meets: what a failed step raises, and what `continue_as_new` does."""

import asyncio
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from perdure._payloads.codec import PLAIN, Packed
from perdure._shared.enums import ErrorCode
from perdure._shared.errors import Failure, type_name
from perdure._workflow.failures.compensation import ErrorOrigin
from perdure.v1 import run_pb2


class ContinueAsNew(BaseException):
    """Not an `Exception`, so that compensation does not take it for a failure."""

    def __init__(self, input: Packed) -> None:
        super().__init__()
        self.input = input


def step_failure(error: run_pb2.Error, origin: ErrorOrigin, rules: int) -> Failure:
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
    origin.attach(failure)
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
