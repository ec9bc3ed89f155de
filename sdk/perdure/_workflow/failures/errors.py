"""The exceptions that workflow code meets: the one that a failed step raises, and the one behind `continue_as_new`."""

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
    """Raised by `continue_as_new`. It is not an `Exception`, so that `except Exception` does not compensate for it."""

    def __init__(self, input: Packed) -> None:
        super().__init__()
        self.input = input


def step_failure(error: run_pb2.Error, origin: ErrorOrigin, rules: int) -> Failure:
    """Build the exception for a failed step.

    It has the handler's own subclass of `Failure` if this process has that class. For a timeout, it is also a
    `TimeoutError`.
    """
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
    """Return whether the error came from a failed step, or is a group of nothing but such errors."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_step_failure, error.exceptions))
    return isinstance(error, Failure) and error._exception_types is not None


def continuation(error: BaseException | None) -> ContinueAsNew | None:
    """Return the error if it is a `ContinueAsNew`, or the first one inside it if it is a group. Otherwise None."""
    while isinstance(error, BaseExceptionGroup):
        found = error.subgroup(ContinueAsNew)
        error = found.exceptions[0] if found else None
    return error if isinstance(error, ContinueAsNew) else None


def error_of(future: "asyncio.Future[object]") -> BaseException | None:
    """Return what an ended future raised, without marking the error as retrieved."""
    return asyncio.CancelledError() if asyncio.Future.cancelled(future) else future._exception


def _known_class(error: run_pb2.Error) -> type[Failure]:
    """Find the subclass of `Failure` that the handler raised, among the loaded classes. No module is imported.

    A class from a script is matched without its module, which is `__main__` in only one of the two processes.
    """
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
