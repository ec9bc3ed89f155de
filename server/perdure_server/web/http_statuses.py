"""The HTTP status of each kind of refusal."""

from perdure._shared.errors import (
    Conflict,
    Forbidden,
    InvalidRequest,
    NotFound,
    TooLarge,
    Unauthorized,
    Unavailable,
)

# The first matching class decides, so a subclass must come before its base class.
_STATUSES = [
    (TooLarge, 413),
    (InvalidRequest, 400),
    (Forbidden, 403),
    (Unauthorized, 401),
    (NotFound, 404),
    (Conflict, 409),
    (Unavailable, 503),
]


def http_status(error: Exception) -> int:
    return next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)
