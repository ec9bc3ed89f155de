"""Converts Perdure's errors to gRPC statuses, and back."""

from grpc import StatusCode

from perdure._shared import errors
from perdure._shared.limits import KIB
from perdure._shared.truncation import cut

# A subclass comes before its base.
_STATUSES: dict[type[errors.PerdureError], StatusCode] = {
    errors.InvalidRequest: StatusCode.INVALID_ARGUMENT,
    errors.NotFound: StatusCode.NOT_FOUND,
    errors.AlreadyExists: StatusCode.ALREADY_EXISTS,
    errors.Conflict: StatusCode.FAILED_PRECONDITION,
    errors.Forbidden: StatusCode.PERMISSION_DENIED,
    errors.Unauthorized: StatusCode.UNAUTHENTICATED,
    errors.Unanswered: StatusCode.DEADLINE_EXCEEDED,
    errors.Overloaded: StatusCode.RESOURCE_EXHAUSTED,
    errors.Unavailable: StatusCode.UNAVAILABLE,
    errors.DataLoss: StatusCode.DATA_LOSS,
}

# gRPC itself gives these statuses for a broken connection. When the server gives one, its message begins with
# `_FIRST_WORDS`, so that callers can tell the two cases apart.
_AMBIGUOUS = {StatusCode.INTERNAL, StatusCode.UNAVAILABLE}
_FIRST_WORDS = "the server"

# The error for an RPC that the server does not have begins with these words, in every release.
NO_SUCH_METHOD = "there is no method"


def status_of(error: errors.PerdureError) -> StatusCode:
    return next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), StatusCode.INTERNAL)


def details_of(error: errors.PerdureError) -> str:
    """Return the message to send with the error's status.

    The message is shortened, because gRPC percent-encodes it and turns more than 8 KB into RESOURCE_EXHAUSTED.
    """
    details = str(error)
    if status_of(error) in _AMBIGUOUS and not is_in_the_servers_words(details):
        details = f"{_FIRST_WORDS} failed: {details}"
    return cut(details, 2 * KIB)


def is_in_the_servers_words(details: str) -> bool:
    """Return whether the server wrote this status message, rather than gRPC or a proxy."""
    return details.startswith(_FIRST_WORDS)


def error_of(status_number: int, message: str) -> errors.PerdureError:
    for kind, code in _STATUSES.items():
        if code.value[0] == status_number:
            return kind(message)
    return errors.PerdureError(message)
