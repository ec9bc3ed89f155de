"""`Database`: an application's engine, sync or async, and what Perdure needs to know about its connections."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from perdure._shared.errors import InvalidRequest, PerdureError

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

# A try fails if another process creates a table at the same moment. The next try finds that table.
_CREATE_TRIES = 5
_SQLITE_BUSY, _SQLITE_LOCKED = 5, 6
# A serialization failure, a deadlock, and a lock's timeout, as SQLSTATEs and as MySQL's error numbers.
_CONTENTION = {"40001", "40P01", "55P03", 1205, 1213}


class Database:
    """An engine, and the tables that one feature needs in it.

    Perdure's queries are written once, for a `Connection`. With an async engine they run under `run_sync`.
    """

    def __init__(self, engine: Any, tables: Sequence[sa.Table], create_tables: bool) -> None:
        sync_engine = getattr(engine, "sync_engine", engine)
        if not isinstance(sync_engine, sa.Engine):
            raise TypeError(
                f"engine must be a SQLAlchemy Engine or AsyncEngine, not a {type(engine).__name__}"
            )
        self.engine: sa.Engine = sync_engine
        if isinstance(self.engine.pool, sa.StaticPool | sa.SingletonThreadPool):
            raise InvalidRequest(
                f"an engine with a {type(self.engine.pool).__name__}, as for SQLite in memory, can't give each "
                "transaction a connection of its own; use a SQLite file, and the default pool"
            )

        self.async_engine: AsyncEngine | None = None if engine is self.engine else engine
        # Set once the tables are known to exist.
        self.has_tables = False
        self._tables = tables
        self._may_create = create_tables
        self._is_sqlite = self.engine.dialect.name == "sqlite"

    def __str__(self) -> str:
        return self.engine.url.set(query={}).render_as_string(hide_password=True)

    def is_reached_by(self, connection: sa.Connection) -> bool:
        """Return False if the connection is plainly to another database. Its host, user and driver may differ."""
        other = connection.engine
        return other.pool is self.engine.pool or _name_of(other.url) == _name_of(self.engine.url)

    def ensure_tables(self, connection: sa.Connection) -> None:
        """Create the missing tables, through a connection of Perdure's own that has no transaction yet."""
        if not self._may_create or self.has_tables:
            return
        for tries_left in reversed(range(_CREATE_TRIES)):
            try:
                with connection.begin():
                    self._create(connection)
                break
            except sa.exc.DBAPIError as error:
                if error.connection_invalidated or is_contention(error):
                    raise
                if not tries_left:
                    raise self._creation_error(error) from None
        self.has_tables = True

    def prepare_to_write(self, connection: sa.Connection) -> None:
        """Make sure that the tables exist, and that what is written next is in a transaction.

        The connection may be in the middle of the application's transaction, which this leaves intact.
        """
        if self._is_sqlite:
            is_autocommit = not self._begin_on_sqlite(connection)
        else:
            is_autocommit = _is_autocommit(connection)
            if self._may_create and not self.has_tables:
                self._ensure_tables_separately()

        if is_autocommit:
            level = "SERIALIZABLE" if self._is_sqlite else "READ COMMITTED"
            raise InvalidRequest(
                "the connection is in autocommit mode, so Perdure's row could not commit together with yours; "
                f"use engine.execution_options(isolation_level={level!r})"
            )

    def _begin_on_sqlite(self, connection: sa.Connection) -> bool:
        """Make a write that changes nothing, and return whether a transaction is open after it.

        Python's driver has several modes of transaction control, and by default sends BEGIN only before a write.
        """
        no_change = sa.delete(self._tables[0]).where(sa.false())
        try:
            connection.execute(no_change)
        except sa.exc.OperationalError as error:
            if not self._may_create or "no such table" not in str(error.orig):
                raise
            # A second connection would wait for this one's lock.
            for _ in range(_CREATE_TRIES):
                with suppress(sa.exc.OperationalError):
                    self._create(connection)
                    break
            connection.execute(no_change)
        return bool(getattr(connection.connection.driver_connection, "in_transaction", True))

    def _ensure_tables_separately(self) -> None:
        """Create the tables on a connection from a new pool.

        DDL may commit or abort the application's transaction, and the application's pool may be full.
        """
        separate = sa.Engine(self.engine.pool.recreate(), self.engine.dialect, self.engine.url)
        separate.update_execution_options(**self.engine.get_execution_options())
        try:
            with separate.connect() as connection:
                self.ensure_tables(connection)
        finally:
            separate.pool.dispose()

    def _create(self, connection: sa.Connection) -> None:
        for table in self._tables:
            table.create(connection, checkfirst=True)

    def _creation_error(self, error: sa.exc.DBAPIError) -> PerdureError:
        names, reason = " and ".join(each.name for each in self._tables), str(error.orig).partition("\n")[0]
        return PerdureError(
            f"cannot create {names} in {self} ({reason}); "
            "call perdure.define_tables(metadata), and create the tables in a migration"
        )


def is_contention(error: sa.exc.SQLAlchemyError) -> bool:
    """Return whether other transactions held a lock or all the connections, so that a later try may succeed."""
    if isinstance(error, sa.exc.TimeoutError):
        return True
    cause = getattr(error, "orig", None)
    codes = [
        getattr(cause, "sqlstate", None),
        getattr(cause, "pgcode", None),
        *getattr(cause, "args", ())[:1],
    ]
    return getattr(cause, "sqlite_errorcode", 0) & 0xFF in (_SQLITE_BUSY, _SQLITE_LOCKED) or any(
        isinstance(code, str | int) and code in _CONTENTION for code in codes
    )


def _is_autocommit(connection: sa.Connection) -> bool:
    driver_connection = connection.connection.dbapi_connection
    assert driver_connection is not None
    try:
        return connection.dialect.detect_autocommit_setting(driver_connection)
    except NotImplementedError:
        return connection.get_execution_options().get("isolation_level") == "AUTOCOMMIT"


def _name_of(url: sa.URL) -> tuple[str, str | None]:
    backend = url.get_backend_name()
    return backend, os.path.realpath(url.database or "") if backend == "sqlite" else url.database
