"""Statuses and codes. Each is a string enum whose value is its name."""

from enum import StrEnum


class RunStatus(StrEnum):
    """Where a run stands."""

    RUNNING = "RUNNING"
    PAUSED = "PAUSED"
    CANCELLING = "CANCELLING"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"

    @property
    def is_terminal(self) -> bool:
        """Whether the run has ended."""
        return self in _ENDED


class StageStatus(StrEnum):
    """Where a stage stands."""

    PENDING = "PENDING"
    READY = "READY"
    RUNNING = "RUNNING"
    RETRY_SCHEDULED = "RETRY_SCHEDULED"
    SLEEPING = "SLEEPING"
    WAITING_FOR_APPROVAL = "WAITING_FOR_APPROVAL"
    WAITING_FOR_SIGNAL = "WAITING_FOR_SIGNAL"
    SUSPENDED = "SUSPENDED"
    STALLED = "STALLED"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    SKIPPED = "SKIPPED"
    UPSTREAM_FAILED = "UPSTREAM_FAILED"
    CANCELLED = "CANCELLED"

    @property
    def is_terminal(self) -> bool:
        """Whether the stage has ended."""
        return self in _ENDED


_ENDED = frozenset({"COMPLETED", "FAILED", "SKIPPED", "UPSTREAM_FAILED", "CANCELLED"})


class AttemptOutcome(StrEnum):
    """How an attempt ended."""

    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    TIMED_OUT = "TIMED_OUT"
    LEASE_LOST = "LEASE_LOST"
    RELEASED = "RELEASED"
    CANCELLED = "CANCELLED"
    SKIPPED = "SKIPPED"
    RESET = "RESET"
    SUSPENDED = "SUSPENDED"
    STALLED = "STALLED"


class Role(StrEnum):
    """What an API key may do."""

    VIEWER = "VIEWER"
    WORKER = "WORKER"
    OPERATOR = "OPERATOR"
    ADMIN = "ADMIN"


class SignalResult(StrEnum):
    """What became of a signal."""

    DELIVERED = "DELIVERED"
    BUFFERED = "BUFFERED"
    DUPLICATE = "DUPLICATE"


class TickOutcome(StrEnum):
    """What became of one of a schedule's times."""

    STARTED = "STARTED"
    QUEUED = "QUEUED"
    SKIPPED = "SKIPPED"
    FAILED = "FAILED"


class ErrorCode(StrEnum):
    """The built-in failure codes. The first five are never retried; any other string is retryable."""

    VALIDATION_ERROR = "VALIDATION_ERROR"
    MISSING_REQUIRED_DATA = "MISSING_REQUIRED_DATA"
    BUSINESS_REJECTED = "BUSINESS_REJECTED"
    INVALID_STATE = "INVALID_STATE"
    PAYLOAD_TOO_LARGE = "PAYLOAD_TOO_LARGE"
    TIMEOUT = "TIMEOUT"
    RATE_LIMIT_EXCEEDED = "RATE_LIMIT_EXCEEDED"
    TRANSPORT_UNAVAILABLE = "TRANSPORT_UNAVAILABLE"
    UPSTREAM_ERROR = "UPSTREAM_ERROR"
    UNHANDLED_EXCEPTION = "UNHANDLED_EXCEPTION"
    LEASE_LOST = "LEASE_LOST"
    HANDLER_FAILED = "HANDLER_FAILED"
    WORKFLOW_STALLED = "WORKFLOW_STALLED"


class Disposition(StrEnum):
    """Whether trying again could help."""

    RETRYABLE = "RETRYABLE"
    TERMINAL = "TERMINAL"


class CancelReason(StrEnum):
    """Why a cancellation token fired."""

    CANCELLED = "CANCELLED"
    SKIPPED = "SKIPPED"
    RERUN = "RERUN"
    TIMEOUT = "TIMEOUT"
    LEASE_LOST = "LEASE_LOST"
    SHUTDOWN = "SHUTDOWN"
    # The server refused something that the handler sent, such as an invalid spawn.
    REFUSED = "REFUSED"
