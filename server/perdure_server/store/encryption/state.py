"""Reads and changes the row that says which keys a database is encrypted with.

Every transaction begins by reading that row, so all servers switch to a new key at the same point.
"""

import secrets
from collections.abc import Sequence

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure_server.store import bulk, tables
from perdure_server.store.encryption import cipher
from perdure_server.store.encryption.cipher import CIPHER, Cipher
from perdure_server.store.encryption.key_file import KeyFile

READ_KEY_IDS = f"SELECT key_ids FROM {tables.encryption.name}"
ENCRYPTED_TABLES = [table for table in tables.metadata.tables.values() if cipher.encrypted_columns(table)]

_column = tables.encryption.c


def key_ids(connection: Connection) -> str:
    ((stored,),) = bulk.execute(connection, READ_KEY_IDS, fetch=True)
    return str(stored)


def set_key_ids(connection: Connection, new_ids: Sequence[str], key_file: KeyFile) -> None:
    """Change the database's keys, for the rest of this transaction too."""
    connection.execute(sa.update(tables.encryption).values(key_ids=" ".join(new_ids), proposed_id=None))
    connection.info[CIPHER] = Cipher(new_ids, key_file)


def begin_encrypting(connection: Connection, key_file: KeyFile) -> None:
    """Encrypt what is written from now on to an unencrypted database. An empty one needs no rekey afterwards."""
    has_data = any(
        connection.scalar(sa.select(sa.exists().select_from(table)))
        for table in ENCRYPTED_TABLES
        if table is not tables.signing_key
    )
    set_key_ids(connection, [key_file.first_id, *[tables.UNENCRYPTED] * has_data], key_file)
    if not has_data:
        # Copies of the unencrypted signing key may stay in the database's files, so it is replaced.
        bulk.write(connection, bulk.upsert(tables.signing_key, [(1, secrets.token_hex(32))]))


def propose(connection: Connection, key_id: str | None) -> None:
    """Ask the running servers whether they lack this key. None withdraws the question."""
    connection.execute(sa.update(tables.encryption).values(proposed_id=key_id, objection=None))


def unanswered_proposal(connection: Connection) -> str | None:
    key_id: str | None = connection.scalar(sa.select(_column.proposed_id).where(_column.objection.is_(None)))
    return key_id


def object_to(connection: Connection, key_id: str, reason: str) -> None:
    connection.execute(
        sa.update(tables.encryption).where(_column.proposed_id == key_id).values(objection=reason)
    )


def objection(connection: Connection) -> str | None:
    reason: str | None = connection.scalar(sa.select(_column.objection))
    return reason
