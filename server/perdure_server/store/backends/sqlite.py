"""Connections to a SQLite file. A lock file ensures that only one server uses it at a time."""

import fcntl
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from perdure._shared.errors import Unavailable
from perdure_server.store import bulk
from perdure_server.store.backends import wal
from perdure_server.store.errors import CannotOpen

_BUSY_SECONDS, _VACUUM_BUSY_SECONDS = 5, 20
_QUOTED_AT_ONCE = 500
# The result codes that mean an outage: the fault is with the file or the machine, and not with the statement.
_OUTAGES = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_PROTOCOL,
    sqlite3.SQLITE_READONLY,
)
_PRAGMAS = (
    "journal_mode=WAL",
    "synchronous=FULL",
    "fullfsync=ON",
    # In pages, which makes 16 MB. A page that changes many times between two checkpoints is copied only once.
    "wal_autocheckpoint=4000",
    f"journal_size_limit={wal.LIMIT_BYTES}",
    # A statement that writes many rows keeps its own rollback journal, which would otherwise go to a temporary
    # file.
    "temp_store=MEMORY",
    # A negative size is in KiB. This is enough for the upper levels of every index, even with millions of runs.
    "cache_size=-8192",
)
# Finds a statement's `?` variables. The pattern matches quoted text too, so that a question mark inside quotes is not
# taken for a variable.
_QUOTED_OR_VARIABLE = re.compile(r"""'[^']*'|"[^"]*"|\?""")


@contextmanager
def engines(path: Path, readers: int, *, exclusive: bool) -> Iterator[tuple[sa.Engine, sa.Engine]]:
    with ExitStack() as stack:
        if exclusive:
            stack.enter_context(locked(path))
        make_private(path)
        writer, reader = _engine(path, "BEGIN IMMEDIATE", 1), _engine(path, "BEGIN", readers)
        stack.callback(writer.dispose)
        stack.callback(reader.dispose)
        yield writer, reader


def prepare_for_migration(connection: sa.Connection) -> None:
    """There is nothing to prepare, because the lock file already keeps other servers out."""


def is_outage(error: DBAPIError) -> bool:
    # The low byte of an extended result code is its primary code.
    return getattr(error.orig, "sqlite_errorcode", 0) & 0xFF in _OUTAGES


def never_sync(connection: sqlite3.Connection, _record: object) -> None:
    connection.execute("PRAGMA synchronous=OFF")


@contextmanager
def locked(path: Path, *, wait: bool = False) -> Iterator[None]:
    """Hold an exclusive lock on a file beside the database.

    The database file itself is not used for this, because closing any handle on it would drop SQLite's own locks.
    """
    try:
        lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise CannotOpen(f"cannot open the database {path}: {error.strerror}") from None

    with open(lock, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError:
            raise CannotOpen(
                f"the database {path} is locked: another Perdure server is using it; stop that one first"
            ) from None
        yield


def is_locked(path: Path) -> bool:
    try:
        with locked(path):
            return False
    except CannotOpen:
        return True


def vacuum(path: Path) -> None:
    """Rebuild the file and empty its write-ahead log, so that neither has any trace of an overwritten row."""
    try:
        with closing(sqlite3.connect(path, timeout=_VACUUM_BUSY_SECONDS, isolation_level=None)) as connection:
            connection.executescript(
                "PRAGMA synchronous=FULL; PRAGMA fullfsync=ON; PRAGMA secure_delete=ON; VACUUM"
            )
            [[is_busy, _, _]] = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    except sqlite3.Error as error:
        raise Unavailable(f"cannot vacuum {path}: {error}; run the command again") from None
    if is_busy:
        raise Unavailable(f"a reader is keeping the write-ahead log of {path} in use; run the command again")


def make_private(path: Path) -> None:
    """Create the file, if it is missing, readable only by its owner, because it may contain secrets."""
    try:
        if not path.exists():
            path.touch(mode=0o600)
    except OSError as error:
        raise CannotOpen(f"cannot open the database {path}: {error.strerror}") from None


def _engine(path: Path, begin: str, size: int) -> sa.Engine:
    def connect() -> sqlite3.Connection:
        # The driver's automatic transactions are turned off, because it would begin none for SELECT or DDL.
        connection = sqlite3.connect(
            path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False, cached_statements=512
        )
        for pragma in _PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")
        return connection

    engine = sa.create_engine(
        "sqlite://",
        creator=connect,
        poolclass=sa.QueuePool,
        pool_size=size,
        max_overflow=0,
        hide_parameters=True,
    )
    sa.event.listen(engine, "begin", lambda connection: bulk.execute(connection, begin))
    sa.event.listen(engine, "before_cursor_execute", _within_variable_limit, retval=True)
    return engine


def _within_variable_limit(
    _connection: object, cursor: sqlite3.Cursor, statement: str, values: Any, _context: object, many: bool
) -> tuple[str, Any]:
    """If a statement has more variables than this SQLite allows, write their values into its text.

    The limit is 999 before version 3.32, which a long `IN` list passes. SQLite itself quotes the values.
    """
    if many or len(values) <= cursor.connection.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER):
        return statement, values

    quoted: list[str] = []
    for start in range(0, len(values), _QUOTED_AT_ONCE):
        batch = values[start : start + _QUOTED_AT_ONCE]
        quoted += cursor.execute("SELECT " + ",".join(["quote(?)"] * len(batch)), batch).fetchone()

    literals = (f"({each})" for each in quoted)
    return _QUOTED_OR_VARIABLE.sub(
        lambda found: next(literals) if found[0] == "?" else found[0], statement
    ), ()
