"""Reads and writes API keys."""

from dataclasses import astuple

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure._errors import AlreadyExists, NotFound
from perdure._limits import check_text, quoted
from perdure_server.core.keys import Key
from perdure_server.store import bulk, tables

_key = tables.keys.c
# Keys are only ever added and revoked, so every change moves this.
_REVISION = sa.select(sa.func.count() + sa.func.count(_key.revoked_at)).select_from(tables.keys)


def revision(connection: Connection) -> int:
    return connection.scalar(_REVISION) or 0


def load(connection: Connection, app: str | None = None) -> list[Key]:
    """Oldest first."""
    query = sa.select(tables.keys).order_by(_key.created_at, _key.id)
    return [Key(*row) for row in connection.execute(query if app is None else query.where(_key.app == app))]


def add(connection: Connection, key: Key) -> None:
    if bulk.select(connection, tables.keys, [(key.id,)]):
        raise AlreadyExists("that key has been made before")
    bulk.write(connection, bulk.insert(tables.keys, [astuple(key)]))


def revoke(connection: Connection, key_id: str, app: str | None, now: float) -> None:
    """With no `app`, whichever application's it is."""
    check_text(key_id, "id")
    update = (
        sa.update(tables.keys)
        .where(_key.id == key_id)
        .values(revoked_at=sa.func.coalesce(_key.revoked_at, now))
    )
    if not connection.execute(update if app is None else update.where(_key.app == app)).rowcount:
        # It may be the key itself, which must not be repeated.
        raise NotFound(f"there is no key with the id {quoted(key_id[:16])}; `perdure key list` shows the ids")
