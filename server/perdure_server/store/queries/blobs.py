"""Reads and writes the rows of blobs.

Each upload has a row, and its own folder in the blob store. The row is written before any part, and deleted after the
last one, so a crash never leaves parts that no row names. At most one row with a digest is READY in an application.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure._shared.errors import NotFound
from perdure_server.store import bulk, tables

UPLOADING, READY, DELETING = "UPLOADING", "READY", "DELETING"
_ROWS_AT_ONCE = 100
_column = tables.blobs.c


class BlobRow(NamedTuple):
    id: str
    app: str
    digest: str
    size: int
    # The id of the blob store that has the parts.
    store_id: str
    # The key of the parts, in hex.
    key: str
    status: str
    # When an idle upload is dropped. It is None if the blob is READY, and 0 if it is DELETING.
    expires_at: float | None


def by_id(connection: Connection, app: str, blob_id: str, lock: str = "") -> BlobRow | None:
    rows = bulk.select(connection, tables.blobs, [(blob_id,)] if blob_id.isalnum() else [], lock)
    return next((row for row in map(BlobRow._make, rows) if row.app == app), None)


def ready(connection: Connection, app: str, digest: str) -> BlobRow | None:
    rows = bulk.select(connection, tables.blobs, [(app, digest, READY)], by=("app", "digest", "status"))
    return BlobRow._make(rows[0]) if rows else None


def lock(
    connection: Connection, keys: Iterable[tuple[str, str]], clause: str = "FOR UPDATE"
) -> list[tuple[str, str, str, str]]:
    """Lock the rows with these applications and digests. Return each one's id, application, digest and status."""
    columns = ("id", "app", "digest", "status")
    return [
        (blob_id, app, digest, status)
        for blob_id, app, digest, status in bulk.select(
            connection, tables.blobs, sorted(keys), clause, by=("app", "digest"), columns=columns
        )
    ]


def require(connection: Connection, app: str, digests: Collection[str], clause: str) -> None:
    """Raise `NotFound` unless all these blobs are stored. With a locking clause, they stay so until the commit."""
    found = lock(connection, [(app, each) for each in digests], clause)
    if missing := set(digests) - {digest for _, _, digest, status in found if status == READY}:
        raise not_found(min(missing))


def not_found(digest: str) -> NotFound:
    return NotFound(
        f"there is no blob {digest}; it was never uploaded to this application, or was deleted with the last run "
        "that referred to it"
    )


def add(connection: Connection, blob: BlobRow) -> None:
    bulk.write(connection, bulk.insert(tables.blobs, [blob]))


def set_status(
    connection: Connection, blob_ids: Collection[str], status: str, expires_at: float | None
) -> None:
    if blob_ids:
        connection.execute(
            sa.update(tables.blobs)
            .where(_column.id.in_(blob_ids))
            .values(status=status, expires_at=expires_at)
        )


def mark_for_deletion(connection: Connection, blob_ids: Collection[str]) -> None:
    set_status(connection, blob_ids, DELETING, 0)


def drop_idle_uploads(connection: Connection, now: float) -> int:
    idle = sa.select(_column.id).where(_column.expires_at > 0, _column.expires_at <= now).limit(_ROWS_AT_ONCE)
    mark_for_deletion(connection, found := connection.scalars(idle.with_for_update(skip_locked=True)).all())
    return len(found)


def marked_for_deletion(connection: Connection, store_id: str) -> list[str]:
    query = sa.select(_column.id).where(_column.expires_at == 0, _column.store_id == store_id)
    return list(connection.scalars(query.limit(_ROWS_AT_ONCE)))


def delete(connection: Connection, blob_ids: Iterable[str]) -> None:
    bulk.write(connection, bulk.delete(tables.blobs, [(each,) for each in blob_ids]))


def store_in_use(connection: Connection) -> str | None:
    """Return the id of the store that has the database's blobs, or None if there are no blobs."""
    found: str | None = connection.scalar(sa.select(_column.store_id).order_by(_column.id.desc()).limit(1))
    return found


def totals(connection: Connection, app: str) -> tuple[int, int]:
    """Return the number of the application's blobs, and the sum of their sizes."""
    query = sa.select(sa.func.count(), sa.func.sum(_column.size)).where(
        _column.app == app, _column.status == READY
    )
    count, size = connection.execute(query).one()
    return count, int(size or 0)
