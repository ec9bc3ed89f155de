"""Perdure's exceptions, divided by what the caller should do about them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from perdure._shared.enums import ErrorCode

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
    """An input does not fit the handler's annotation, or a call its entity's methods, so no code was called."""


class BatchError(InvalidRequest):
    """Some pipelines given to `start_many` were refused. The others have started.

    `runs` has one item for each pipeline, which is None if the pipeline was refused. `errors` maps the index of
    each refused pipeline to its error.
    """

    runs: list[Any]
    errors: dict[int, PerdureError]


class NotFound(PerdureError):
    """There is no such run, stage, schedule, policy or key."""


class Conflict(PerdureError):
    """The request is not possible in the present state, as when approving a rejected stage. Nothing was changed."""


class AlreadyExists(Conflict):
    """An idempotency key or a request id was used before, for a different request."""


class Unauthorized(PerdureError):
    """The API key is missing, wrong or revoked, or its role does not allow this call."""


class Forbidden(Unauthorized):
    """The API key is valid, but its role does not allow this call."""


class Unavailable(PerdureError):
    """The server or its database could not be reached in time. The request may have been applied."""


class Unanswered(Unavailable):
    """The call ran out of time. The server may be dead, or just slow."""


class Overloaded(Unavailable):
    """The server is running, but it or the run is too busy for this request. The request was not applied."""


class DataLoss(PerdureError):
    """Stored data that the request needs has been altered, damaged or lost. Trying again will not help."""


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
    """Raise this in a handler to fail on purpose. In a workflow, awaiting a step that failed raises it.

    - `code` is an `ErrorCode` or any string.
    - `retryable=False` prevents retries, whatever the code.
    - `retry_after` replaces the delay before the next retry.
    - `details` is JSON of at most 8 KiB.

    If a handler raises a subclass, a workflow can catch that subclass. It can catch a timeout as `TimeoutError`
    too.
    """

    # Set only on the failure that a step raises in a workflow: the class names of the handler's exception.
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
    """Return the name of an exception class, as it is stored with a failure and matched by `Retry.on`."""
    return f"{kind.__module__}.{kind.__qualname__}"
