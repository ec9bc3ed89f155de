"""Opens a database and hands out its transactions."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError, DBAPIError, InterfaceError, OperationalError

from perdure._errors import Unavailable
from perdure_server.store import postgresql, schema, sqlite, tables
from perdure_server.store.clock import Clock
from perdure_server.store.errors import CannotOpen, Contended, reason

READERS = 4
# For keys, so that a slow view holds up no call.
_SPARE_READERS = 1
# A server goes by policies and keys that it read at most this long ago. So whoever changes one waits this long.
STALE_SECONDS = 0.3


class Database:
    """One connection that writes, used by one thread, and a few that read.

    A `scratch` database is a new SQLite file that will be thrown away, so it needs no migration history
    and no waiting for the disk. Without `exclusive`, a server may be using the same SQLite file.
    """

    def __init__(self, url: str, *, scratch: bool = False, exclusive: bool = True) -> None:
        parsed = parse(url)
        # Other servers may be writing to it too.
        self.shared = parsed.get_backend_name() != "sqlite"
        self.name = parsed.set(query={}).render_as_string(hide_password=True)
        self.is_pooled = False
        self.clock = Clock()

        with ExitStack() as opened:
            backend = postgresql if self.shared else sqlite
            engines = postgresql.engines if self.shared else partial(sqlite.engines, exclusive=exclusive)
            self._writer, self._reader = opened.enter_context(engines(parsed, READERS + _SPARE_READERS))
            if scratch:
                sa.event.listen(self._writer, "connect", sqlite.never_sync)
            try:
                with self._writer.begin() as connection:
                    backend.prepare_for_migration(connection)
                    (tables.metadata.create_all if scratch else schema.upgrade)(connection)
                    if self.shared:
                        self.is_pooled = connection.info[postgresql.IS_POOLED]
                        self.clock.set_by(connection)
            except DBAPIError as error:
                raise CannotOpen(f"cannot open the database {self.name}: {reason(error)}") from None
            self._opened = opened.pop_all()
        self._writing: sa.Connection | None = None

    @contextmanager
    def writing(self, *, patient: bool = True) -> Iterator[sa.Connection]:
        """A transaction that is on disk when the block ends. It begins with its first statement, if any.

        It raises `Contended` rather than wait long for another server's lock or, unless `patient`, at all.
        """
        with _outages():
            connection, self._writing = self._writing or self._writer.connect(), None
            try:
                connection.info[postgresql.IS_PATIENT] = patient
                yield connection
                connection.commit()
            except BaseException:
                _roll_back(connection)
                raise
            self._writing = connection

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """A snapshot. It never waits for the writer, nor holds it up."""
        with _outages(), self._reader.connect() as connection:
            yield connection

    @contextmanager
    def apart(self) -> Iterator[sa.Connection]:
        """A PostgreSQL connection of its own, on which each statement commits by itself."""
        engine = postgresql.engine(self._writer.url, pool_size=1, isolation_level="AUTOCOMMIT")
        try:
            with _outages(), engine.connect() as connection:
                yield connection
        finally:
            engine.dispose()

    def close(self) -> None:
        if self._writing is not None:
            self._writing.close()
        self._opened.close()


def parse(url: str) -> sa.URL:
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


def _roll_back(connection: sa.Connection) -> None:
    """Statements go straight to the driver, so SQLAlchemy may not know that the connection is broken."""
    driver: Any = None if connection.invalidated else connection.connection.driver_connection
    if driver is not None:
        try:
            driver.rollback()
        except driver.Error:
            connection.invalidate()
    with suppress(DBAPIError):
        connection.close()


@contextmanager
def _outages() -> Iterator[None]:
    try:
        yield
    except DBAPIError as error:
        if getattr(error.orig, "sqlstate", None) in postgresql.CONTENTION:
            raise Contended from None
        if error.connection_invalidated or isinstance(error, OperationalError | InterfaceError):
            raise Unavailable(f"the server's database is unavailable: {reason(error)}") from None
        raise
