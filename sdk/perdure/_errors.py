"""Errors, split by what the caller should do about them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from perdure._enums import ErrorCode

if TYPE_CHECKING:
    from datetime import timedelta


class PerdureError(Exception):
    """The base of every error that Perdure raises."""


class InvalidRequest(PerdureError, ValueError):
    """The request can never succeed as it is. Nothing was changed."""


class TooLarge(InvalidRequest):
    """Something is over a size limit."""


class TooLargeForProxy(TooLarge):
    """A proxy refused a request for its size. The server would have taken it."""


class UnfitInput(InvalidRequest):
    """An input does not fit its annotation, so its handler was not called."""


class BatchError(InvalidRequest):
    """Some pipelines given to `start_many` were refused. The others have started.

    `runs` has one entry per pipeline, None where it was refused. `errors` maps those indexes to the reason.
    """

    runs: list[Any]
    errors: dict[int, PerdureError]


class NotFound(PerdureError):
    """There is no such run or stage."""


class Conflict(PerdureError):
    """The request does not fit the present state. Nothing was changed."""


class AlreadyExists(Conflict):
    """A key or request id was used before, for another request."""


class Unauthorized(PerdureError):
    """The key is missing, wrong or revoked, or its role does not allow this."""


class Forbidden(Unauthorized):
    """The key is good, but its role does not allow this."""


class Unavailable(PerdureError):
    """The server or its database could not be reached in time. The request may have been applied."""


class Unanswered(Unavailable):
    """The call ran out of time. The server may be dead, or just slow."""


class Overloaded(Unavailable):
    """The server is well, but it or the run is too busy for this request. The request was not applied."""


class RunFailed(PerdureError):
    """The run ended FAILED. `stage`, `code`, `message` and `details` describe its first failure."""

    def __init__(self, run_id: str, stage: str, code: str, message: str, details: Any = None) -> None:
        super().__init__(run_id, stage, code, message, details)
        self.run_id = run_id
        self.stage = stage
        self.code = code
        self.message = message
        self.details = details

    def __str__(self) -> str:
        return f"run {self.run_id} failed at stage {self.stage!r} with {self.code}: {self.message}"


class RunCancelled(PerdureError):
    """The run ended CANCELLED."""

    def __init__(self, run_id: str) -> None:
        super().__init__(run_id)
        self.run_id = run_id

    def __str__(self) -> str:
        return f"run {self.run_id} was cancelled"


class HistoryMismatch(PerdureError):
    """A workflow's code does not fit a recorded history. The message names the step and the difference."""


class Failure(PerdureError):
    """Raise this in a handler to fail on purpose. In a workflow, a step that failed raises it.

    `code` is an `ErrorCode` or any string. `retryable=False` makes the failure final whatever the code.
    `retry_after` replaces the delay before the next retry. `details` is JSON of at most 8 KiB.
    A workflow can catch a subclass by its name, and a timeout as `TimeoutError` too.
    """

    # Set when a step raises it in a workflow: the classes of the exception that the handler raised.
    _exception_types: tuple[str, ...] | None = None

    def __init__(
        self,
        message: str,
        code: str = ErrorCode.HANDLER_FAILED,
        retryable: bool | None = None,
        retry_after: float | timedelta | None = None,
        details: Any = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.retryable = retryable
        self.retry_after = retry_after
        self.details = details


def type_name(kind: type[BaseException]) -> str:
    """An exception's class as failures and `Retry.on` name it."""
    return f"{kind.__module__}.{kind.__qualname__}"
