"""The engine's clock. Servers that share a database follow the database's clock, so that they agree on deadlines."""

import time

from sqlalchemy import Connection

_LEAST_CORRECTION = 0.005


class Clock:
    """Gives this machine's time until `set_by` is called, and the database server's time from then on."""

    def __init__(self) -> None:
        self._offset: float | None = None

    def now(self) -> float:
        return time.time() if self._offset is None else time.monotonic() + self._offset

    def set_by(self, connection: Connection) -> None:
        """Synchronise with PostgreSQL's clock. A difference that is within the error of the measurement is ignored."""
        asked_at = time.monotonic()
        database_time = connection.exec_driver_sql(
            "SELECT extract(epoch FROM clock_timestamp())::float8"
        ).scalar_one()
        took = time.monotonic() - asked_at

        offset = database_time - (asked_at + took / 2)
        if self._offset is None or abs(offset - self._offset) > max(took, _LEAST_CORRECTION):
            self._offset = offset
