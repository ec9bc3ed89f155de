"""The errors that the store raises."""

from sqlalchemy.exc import DBAPIError

from perdure._shared.errors import Unavailable


class CannotOpen(Unavailable):
    """The server cannot start on this database."""


class Contended(Exception):
    """Another server holds a lock that this transaction needs, or inserted the same row first.

    Retry the transaction.
    """


class HalfWritten(Exception):
    """A large operation is still writing a run that is being read. Retry the read."""


def reason(error: DBAPIError) -> str:
    """Return the first line of the driver's message, which contains neither the statement nor its data."""
    return str(error.orig).strip().partition("\n")[0]
