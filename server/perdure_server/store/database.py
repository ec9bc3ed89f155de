"""Opens a database and hands out its transactions."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError, DBAPIError, InterfaceError, OperationalError

from perdure._errors import Unavailable
from perdure_server.store import postgresql, schema, sqlite, tables
from perdure_server.store.errors import CannotOpen, reason

READERS = 4


class Database:
    """One connection that writes, used by one thread, and a few that read.

    A `scratch` database is a new SQLite file that will be thrown away, so it needs no migration history
    and no waiting for the disk.
    """

    def __init__(self, url: str, *, scratch: bool = False) -> None:
        parsed = _parse(url)
        # Other servers may be writing to it too.
        self.shared = parsed.get_backend_name() != "sqlite"
        self.name = parsed.set(query={}).render_as_string(hide_password=True)

        with ExitStack() as opened:
            backend = postgresql if self.shared else sqlite
            self._writer, self._reader = opened.enter_context(backend.engines(parsed, READERS))
            if scratch:
                sa.event.listen(self._writer, "connect", sqlite.never_sync)
            try:
                with self._writer.begin() as connection:
                    backend.prepare_for_migration(connection)
                    (tables.metadata.create_all if scratch else schema.upgrade)(connection)
            except DBAPIError as error:
                raise CannotOpen(f"cannot open the database {self.name}: {reason(error)}") from None
            self._opened = opened.pop_all()
        self._writing: sa.Connection | None = None

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """A transaction that is on disk when the block ends. It begins with its first statement, if any."""
        with _outages():
            connection, self._writing = self._writing or self._writer.connect(), None
            try:
                yield connection
                connection.commit()
            except BaseException:
                # Hanging up rolls back, whatever state the connection is in.
                connection.invalidate()
                connection.close()
                raise
            self._writing = connection

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """A snapshot. It never waits for the writer, nor holds it up."""
        with _outages(), self._reader.connect() as connection:
            yield connection

    def close(self) -> None:
        if self._writing is not None:
            self._writing.close()
        self._opened.close()


def _parse(url: str) -> sa.URL:
    try:
        parsed = sa.make_url(url)
    except (ArgumentError, ValueError):
        parsed = None

    # The URL is not repeated, since it may hold a password.
    if parsed is None or parsed.get_backend_name() not in ("sqlite", "postgresql", "postgres"):
        raise CannotOpen(
            "the database URL must look like sqlite:///perdure.db or postgresql://user@host/name"
        )
    return parsed


@contextmanager
def _outages() -> Iterator[None]:
    try:
        yield
    except DBAPIError as error:
        if error.connection_invalidated or isinstance(error, OperationalError | InterfaceError):
            raise Unavailable(f"the server's database is unavailable: {reason(error)}") from None
        raise
