"""Which gRPC status stands for which error, in both directions."""

from grpc import StatusCode

from perdure import _errors as errors
from perdure._limits import KIB, cut

# A subclass comes before its base. Of an error's statuses, the first is the one that the server sends.
_STATUSES: dict[type[errors.PerdureError], tuple[StatusCode, ...]] = {
    errors.InvalidRequest: (StatusCode.INVALID_ARGUMENT,),
    errors.NotFound: (StatusCode.NOT_FOUND,),
    errors.AlreadyExists: (StatusCode.ALREADY_EXISTS,),
    errors.Conflict: (StatusCode.FAILED_PRECONDITION,),
    errors.Forbidden: (StatusCode.PERMISSION_DENIED,),
    errors.Unauthorized: (StatusCode.UNAUTHENTICATED,),
    errors.Unanswered: (StatusCode.DEADLINE_EXCEEDED,),
    errors.Overloaded: (StatusCode.RESOURCE_EXHAUSTED,),
    errors.Unavailable: (
        StatusCode.UNAVAILABLE,
        # A connection that breaks in mid-call can show as either of these.
        StatusCode.CANCELLED,
        StatusCode.UNKNOWN,
    ),
}


def status_of(error: errors.PerdureError) -> StatusCode:
    return next(
        (codes[0] for kind, codes in _STATUSES.items() if isinstance(error, kind)), StatusCode.INTERNAL
    )


def details_of(error: errors.PerdureError) -> str:
    """Details are percent-encoded, and gRPC turns more than 8 KB of them into RESOURCE_EXHAUSTED."""
    return cut(str(error), 2 * KIB)


def error_of(status_number: int, message: str) -> errors.PerdureError:
    for kind, codes in _STATUSES.items():
        if any(code.value[0] == status_number for code in codes):
            return kind(message)
    return errors.PerdureError(message)
