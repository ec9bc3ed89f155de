"""The public statuses and codes. Each is a string enum whose values equal their names."""

import re
from enum import StrEnum
from functools import cached_property
from typing import Self


class OpenEnum(StrEnum):
    """An enum to which a later release may add members.

    A value that a newer server sends, and that this release does not know, becomes "UNKNOWN_n", where n is its
    number in the protocol. That value is an instance of the enum, but equals no member and is not listed among them.
    """

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        if not (isinstance(value, str) and re.fullmatch("UNKNOWN_-?[0-9]+", value)):
            return None
        unknown = str.__new__(cls, value)
        unknown._name_ = unknown._value_ = value
        return unknown

    @property
    def is_known(self) -> bool:
        """False for a value that a newer server sent, and that this release of Perdure does not know."""
        return self.name in type(self).__members__


class RunStatus(OpenEnum):
    """The status of a run."""

    RUNNING = "RUNNING"
    PAUSED = "PAUSED"
    CANCELLING = "CANCELLING"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"

    @cached_property
    def is_terminal(self) -> bool:
        """Whether the run has ended."""
        return self in _ENDED


class StageStatus(OpenEnum):
    """The status of a stage."""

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

    @cached_property
    def is_terminal(self) -> bool:
        """Whether the stage has ended."""
        return self in _ENDED


_ENDED = frozenset({"COMPLETED", "FAILED", "SKIPPED", "UPSTREAM_FAILED", "CANCELLED"})


class AttemptOutcome(OpenEnum):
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


class Role(OpenEnum):
    """What an API key may do."""

    VIEWER = "VIEWER"
    WORKER = "WORKER"
    OPERATOR = "OPERATOR"
    ADMIN = "ADMIN"


class SignalResult(OpenEnum):
    """What happened to a signal: a wait received it, it was stored for a later wait, or its id was a repeat."""

    DELIVERED = "DELIVERED"
    BUFFERED = "BUFFERED"
    DUPLICATE = "DUPLICATE"


class TickOutcome(OpenEnum):
    """What happened at one of a schedule's times."""

    STARTED = "STARTED"
    QUEUED = "QUEUED"
    SKIPPED = "SKIPPED"
    FAILED = "FAILED"


class DeliveryOutcome(OpenEnum):
    """What became of a request to a webhook. IGNORED means that the provider was only checking the address."""

    ACCEPTED = "ACCEPTED"
    DUPLICATE = "DUPLICATE"
    IGNORED = "IGNORED"
    REFUSED = "REFUSED"


class ErrorCode(StrEnum):
    """The built-in failure codes.

    VALIDATION_ERROR, MISSING_REQUIRED_DATA, BUSINESS_REJECTED, INVALID_STATE and PAYLOAD_TOO_LARGE are never
    retried. Any other code, including a handler's own, is retryable.
    """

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
    WORKER_GONE = "WORKER_GONE"


class Disposition(OpenEnum):
    """Whether a failure may be retried."""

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
