"""Which gRPC status stands for which error, in both directions."""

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
}

# gRPC gives these statuses for a broken connection too, so callers know the server's own by their first words.
_AMBIGUOUS = {StatusCode.INTERNAL, StatusCode.UNAVAILABLE}
_FIRST_WORDS = "the server"


def status_of(error: errors.PerdureError) -> StatusCode:
    return next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), StatusCode.INTERNAL)


def details_of(error: errors.PerdureError) -> str:
    """Details are percent-encoded, and gRPC turns more than 8 KB of them into RESOURCE_EXHAUSTED."""
    details = str(error)
    if status_of(error) in _AMBIGUOUS and not is_in_the_servers_words(details):
        details = f"{_FIRST_WORDS} failed: {details}"
    return cut(details, 2 * KIB)


def is_in_the_servers_words(details: str) -> bool:
    return details.startswith(_FIRST_WORDS)


def error_of(status_number: int, message: str) -> errors.PerdureError:
    for kind, code in _STATUSES.items():
        if code.value[0] == status_number:
            return kind(message)
    return errors.PerdureError(message)
