"""Short accounts of what went wrong with a database."""

from sqlalchemy.exc import DBAPIError

from perdure._shared.errors import Unavailable


class CannotOpen(Unavailable):
    """The server cannot start on this database."""


class Contended(Exception):
    """Another server holds a lock that this transaction needs, or got there first. It is to be tried again."""


class HalfWritten(Exception):
    """A large operation has yet to write all of a run that is being read. The read is to be tried again."""


def reason(error: DBAPIError) -> str:
    """The driver's first line, which holds no statement and no data."""
    return str(error.orig).strip().partition("\n")[0]
