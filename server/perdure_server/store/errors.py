"""Short accounts of what went wrong with a database."""

from sqlalchemy.exc import DBAPIError

from perdure._errors import Unavailable


class CannotOpen(Unavailable):
    """The server cannot start on this database."""


def reason(error: DBAPIError) -> str:
    """The driver's first line, which holds no statement and no data."""
    return str(error.orig).strip().partition("\n")[0]
