"""Reads and writes API keys."""

from dataclasses import astuple

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure._shared.errors import AlreadyExists, NotFound
from perdure._shared.truncation import quoted
from perdure._shared.validation import check_text
from perdure_server.core.api_keys import Key
from perdure_server.store import bulk, tables

_key = tables.keys.c
# The query sums the times too, because after a restore the database can reach the same count with other keys.
_FINGERPRINT = sa.select(sa.func.count(), sa.func.sum(_key.created_at), sa.func.sum(_key.revoked_at))


def fingerprint(connection: Connection) -> tuple[object, ...]:
    """Return a cheap summary of all keys, which changes whenever a key is created or revoked."""
    return tuple(connection.execute(_FINGERPRINT).one())


def exist(connection: Connection) -> bool:
    return connection.scalar(sa.select(_key.id).limit(1)) is not None


def load(connection: Connection, app: str | None = None) -> list[Key]:
    """Return the keys of one application or of all applications, oldest first."""
    query = sa.select(tables.keys).order_by(_key.created_at, _key.id)
    return [Key(*row) for row in connection.execute(query if app is None else query.where(_key.app == app))]


def add(connection: Connection, key: Key) -> None:
    if bulk.select(connection, tables.keys, [(key.id,)]):
        raise AlreadyExists("that key has been made before")
    bulk.write(connection, bulk.insert(tables.keys, [astuple(key)]))


def revoke(connection: Connection, key_id: str, app: str | None, now: float) -> None:
    """Revoke a key, keeping the time of any earlier revocation. If `app` is None, the key may be any application's."""
    check_text(key_id, "id")
    update = (
        sa.update(tables.keys)
        .where(_key.id == key_id)
        .values(revoked_at=sa.func.coalesce(_key.revoked_at, now))
    )
    if not connection.execute(update if app is None else update.where(_key.app == app)).rowcount:
        # The caller may have passed the secret key in place of its id, so the message shows only the first
        # characters.
        raise NotFound(f"there is no key with the id {quoted(key_id[:16])}; `perdure key list` shows the ids")


def signing_key(connection: Connection) -> bytes:
    """Return the key with which addresses are signed."""
    ((_, secret),) = bulk.select(connection, tables.signing_key, [(1,)])
    return bytes.fromhex(secret)
