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


class Damaged(Exception):
    """A stored value can't be decrypted. It has been altered, or moved from another row.

    This is no `PerdureError`, since the commit loop takes such an error to mean that nothing has been changed yet.
    """

    def __init__(self, message: str, run_id: str) -> None:
        super().__init__(message)
        # The run that the value belongs to, if any.
        self.run_id = run_id
