"""Backs up and restores a SQLite database. Each copy shows the database as it was at one moment."""

import os
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from perdure._shared.errors import Conflict, InvalidRequest
from perdure_server.store import schema, tables
from perdure_server.store.backends import sqlite, urls
from perdure_server.store.errors import CannotOpen


class ActiveKey(NamedTuple):
    """A key that had not been revoked when a backup was taken."""

    id: str
    app: str
    role: str
    name: str


def back_up(url: str, target: Path) -> None:
    """Copy the database to `target`. A server may be using the database meanwhile."""
    _copy(_file_of(url), target)


def restore(source: Path, url: str) -> list[ActiveKey]:
    """Copy the backup `source` to the database's path, and return the keys that the restored database accepts.

    Unless `source` has a write-ahead log beside it, nothing is written in its folder, which may be read-only.
    """
    target = _file_of(url)
    with sqlite.locked(target):
        # SQLite would replay a write-ahead log that the old database left behind into the restored file.
        if (log := Path(f"{target}-wal")).exists():
            raise Conflict(f"{log} exists; move it away, with the database that it belongs to")
        # A source with a write-ahead log beside it may be in use, and is incomplete without that log.
        _copy(source, target, immutable=not Path(f"{source.resolve()}-wal").exists())
        return _active_keys(target)


def _active_keys(file: Path) -> list[ActiveKey]:
    """Return the unrevoked keys. The file is not migrated, so the release that made the backup can still open it."""
    query = f"SELECT id, app, role, name FROM {tables.keys.name} WHERE revoked_at IS NULL ORDER BY created_at"
    with closing(_connect(file, immutable=True)) as connection:
        return [ActiveKey(*row) for row in connection.execute(query)]


def _connect(file: Path, *, immutable: bool) -> sqlite3.Connection:
    """Open a database file. Unless it is opened as immutable, SQLite creates files beside it even for reading."""
    return sqlite3.connect(f"{file.resolve().as_uri()}?immutable={immutable:d}", uri=True)


def _file_of(url: str) -> Path:
    parsed = urls.parse(url)
    if not isinstance(parsed, urls.SqliteUrl):
        raise InvalidRequest("this is for SQLite; for PostgreSQL, use pg_dump or its continuous archiving")
    return parsed.path


def _copy(source: Path, target: Path, *, immutable: bool = False) -> None:
    """Copy and verify a database. The target must not exist, and appears either complete and on disk or not at all."""
    if target.exists():
        raise Conflict(f"{target} exists; move it away, or choose another name")
    if not source.is_file():
        raise CannotOpen(f"there is no file {source}")
    if not target.parent.is_dir():
        raise CannotOpen(f"there is no folder {target.parent}")

    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".perdure-") as folder:
            sqlite.make_private(partial := Path(folder) / "copy")
            with (
                closing(_connect(source, immutable=immutable)) as reader,
                closing(sqlite3.connect(partial)) as writer,
            ):
                reader.backup(writer)
                _verify(writer, source)
            os.replace(partial, target)
        _sync(target.parent)
    except (sqlite3.Error, OSError) as error:
        raise CannotOpen(f"cannot copy {source} to {target}: {getattr(error, 'strerror', error)}") from None


def _verify(copy: sqlite3.Connection, source: Path) -> None:
    if not copy.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [schema.VERSION_TABLE]).fetchall():
        raise CannotOpen(f"{source} is not a Perdure database")
    if copy.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
        raise CannotOpen(f"{source} is damaged")


def _sync(folder: Path) -> None:
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
