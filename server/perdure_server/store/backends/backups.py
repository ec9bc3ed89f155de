"""Backs up and restores a SQLite database. Each copy shows the database as it was at one moment.

A backup is one file: a copy of the database, with one more table that has the parts of its blobs. They are copied as
they are stored, so neither a backup nor a restore needs the encryption key.
"""

import os
import sqlite3
import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from perdure._shared import blob_format
from perdure._shared.errors import Conflict, InvalidRequest
from perdure_server.store import schema, tables
from perdure_server.store.backends import sqlite, urls
from perdure_server.store.blobs.blob_store import BlobStore, open_store, part_name
from perdure_server.store.blobs.folder import sync_folder
from perdure_server.store.errors import CannotOpen
from perdure_server.store.queries.blobs import READY

_PARTS = "perdure_backed_up_parts"


class ActiveKey(NamedTuple):
    """A key that had not been revoked when a backup was taken."""

    id: str
    app: str
    role: str
    name: str


def back_up(url: str, target: Path, blobs: str | None = None) -> list[str]:
    """Copy the database and its blobs to `target`. A server may be using the database meanwhile.

    Return the digests of the blobs that have lost a part, and so could not be copied whole.
    """
    source, incomplete = _file_of(url), list[str]()
    if not source.is_file():
        raise CannotOpen(f"there is no file {source}")
    store = open_store(blobs, source)
    assert store is not None
    with sqlite.locked(_backup_marker(source), wait=True):
        _copy(source, target, lambda copy: incomplete.extend(_pack_blobs(copy, store)))
    return incomplete


def is_in_progress(database: Path) -> bool:
    return Path(f"{_backup_marker(database)}.lock").exists() and sqlite.is_locked(_backup_marker(database))


def restore(source: Path, url: str, blobs: str | None = None) -> list[ActiveKey]:
    """Copy the backup `source` to the database's path, and return the keys that the restored database accepts.

    Unless `source` has a write-ahead log beside it, nothing is written in its folder, which may be read-only.
    """
    target = _file_of(url)
    store = open_store(blobs, target)
    assert store is not None
    with sqlite.locked(target):
        # SQLite would replay a write-ahead log that the old database left behind into the restored file.
        if (log := Path(f"{target}-wal")).exists():
            raise Conflict(f"{log} exists; move it away, with the database that it belongs to")
        # A source with a write-ahead log beside it may be in use, and is incomplete without that log.
        is_immutable = not Path(f"{source.resolve()}-wal").exists()
        _copy(source, target, partial(_prepare_restored, store=store), immutable=is_immutable)
        return _active_keys(target)


def _backup_marker(database: Path) -> Path:
    """Return the name that is locked during a backup, which keeps the server from deleting blobs."""
    return Path(f"{database}.backup")


def _pack_blobs(copy: sqlite3.Connection, store: BlobStore) -> list[str]:
    if not _has_table(copy, tables.blobs.name):
        return []
    with copy:
        copy.execute(f"DELETE FROM {tables.blobs.name} WHERE status != ?", [READY])
    if not (found := copy.execute(f"SELECT id, digest, size, store_id FROM {tables.blobs.name}").fetchall()):
        return []
    if store.stored_id() not in {store_id for *_, store_id in found}:
        raise Conflict(
            f"the database's blobs are not in {store.name}; give the server's --blobs to this command too"
        )

    incomplete = {}
    # Without a log, the parts are written only once. The copy is thrown away if this fails.
    copy.executescript(f"PRAGMA journal_mode=DELETE; CREATE TABLE {_PARTS} (blob_id, number, data)")
    with copy:
        for blob_id, digest, size, _ in found:
            for number in range(blob_format.part_count(size)):
                if (data := store.get(part_name(blob_id, number))) is None:
                    incomplete[digest] = True
                else:
                    copy.execute(f"INSERT INTO {_PARTS} VALUES (?, ?, ?)", [blob_id, number, data])
    return list(incomplete)


def _prepare_restored(copy: sqlite3.Connection, store: BlobStore) -> None:
    # The backup's dashboard sessions may have been signed out since.
    if _has_table(copy, tables.sessions.name):
        with copy:
            copy.execute(f"DELETE FROM {tables.sessions.name}")
    _unpack_blobs(copy, store)


def _unpack_blobs(copy: sqlite3.Connection, store: BlobStore) -> None:
    if not _has_table(copy, _PARTS):
        return
    if store.stored_id():
        raise Conflict(
            f"{store.name} has the blobs of another database, which the restored one would go on to delete; move that "
            "store away, or give an empty one with --blobs"
        )
    blob_ids = set()
    for blob_id, number, data in copy.execute(f"SELECT * FROM {_PARTS}"):
        if not (str(blob_id).isalnum() and isinstance(number, int)):
            raise CannotOpen("the backup's blobs are damaged")
        store.put(part_name(blob_id, number), data)
        blob_ids.add(blob_id)
    for blob_id in blob_ids:
        store.sync(blob_id)

    copy.executescript(f"PRAGMA secure_delete=OFF; DROP TABLE {_PARTS}; VACUUM")
    # The store gets its id last, so that an interrupted restore can be repeated.
    with copy:
        copy.execute(f"UPDATE {tables.blobs.name} SET store_id = ?", [store.id])


def _has_table(connection: sqlite3.Connection, name: str) -> bool:
    return bool(connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [name]).fetchall())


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


def _copy(
    source: Path, target: Path, finish: Callable[[sqlite3.Connection], None], *, immutable: bool = False
) -> None:
    """Copy and verify a database, and call `finish` on the copy.

    The target must not exist, and appears either complete and on disk or not at all.
    """
    if target.exists():
        raise Conflict(f"{target} exists; move it away, or choose another name")
    if not source.is_file():
        raise CannotOpen(f"there is no file {source}")
    if not target.parent.is_dir():
        raise CannotOpen(f"there is no folder {target.parent}")

    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".perdure-") as folder:
            sqlite.make_private(unfinished := Path(folder) / "copy")
            with (
                closing(_connect(source, immutable=immutable)) as reader,
                closing(sqlite3.connect(unfinished)) as writer,
            ):
                reader.backup(writer)
                _verify(writer, source)
                finish(writer)
            os.replace(unfinished, target)
        sync_folder(target.parent)
    except (sqlite3.Error, OSError) as error:
        raise CannotOpen(f"cannot copy {source} to {target}: {getattr(error, 'strerror', error)}") from None


def _verify(copy: sqlite3.Connection, source: Path) -> None:
    if not _has_table(copy, schema.VERSION_TABLE):
        raise CannotOpen(f"{source} is not a Perdure database")
    if copy.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
        raise CannotOpen(f"{source} is damaged")
