"""The exceptions that workflow code meets: the one that a failed step raises, and the one behind `continue_as_new`."""

import asyncio

from perdure._definitions.failures import failure_of
from perdure._payloads.codec import Packed
from perdure._shared.errors import Failure
from perdure._workflow.failures.compensation import ErrorOrigin
from perdure.v1 import run_pb2


class ContinueAsNew(BaseException):
    """Raised by `continue_as_new`. It is not an `Exception`, so that `except Exception` does not compensate for it."""

    def __init__(self, input: Packed) -> None:
        super().__init__()
        self.input = input


def step_failure(error: run_pb2.Error, origin: ErrorOrigin, rules: int) -> Failure:
    """Build the exception for a failed step."""
    failure = failure_of(error, rules)
    failure._exception_types = tuple(error.exception_types)
    origin.attach(failure)
    return failure


def is_step_failure(error: BaseException) -> bool:
    """Return whether the error came from a failed step, or is a group of nothing but such errors."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_step_failure, error.exceptions))
    return isinstance(error, Failure) and error._exception_types is not None


def first_bug(error: BaseException) -> BaseException | None:
    """Return the error, or the first one inside it if it is a group, that is not a `Failure`."""
    if isinstance(error, BaseExceptionGroup):
        return next((bug for each in error.exceptions if (bug := first_bug(each)) is not None), None)
    return None if isinstance(error, Failure) else error


def continuation(error: BaseException | None) -> ContinueAsNew | None:
    """Return the error if it is a `ContinueAsNew`, or the first one inside it if it is a group. Otherwise None."""
    while isinstance(error, BaseExceptionGroup):
        found = error.subgroup(ContinueAsNew)
        error = found.exceptions[0] if found else None
    return error if isinstance(error, ContinueAsNew) else None


def error_of(future: "asyncio.Future[object]") -> BaseException | None:
    """Return what an ended future raised, without marking the error as retrieved."""
    return asyncio.CancelledError() if asyncio.Future.cancelled(future) else future._exception
