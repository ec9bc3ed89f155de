"""Reads and writes the sessions of browsers that have signed in to the dashboard."""

from sqlalchemy import Connection

from perdure_server.store import bulk, tables


def add(connection: Connection, digest: str, key_digest: str, expires_at: float) -> None:
    bulk.write(connection, bulk.upsert(tables.sessions, [(digest, key_digest, expires_at)]))


def key_digest(connection: Connection, digest: str, now: float) -> str | None:
    """Return the digest of the API key with which the session began, or None if the session has ended."""
    found = bulk.select(connection, tables.sessions, [(digest,)])
    return next((key for _, key, expires_at in found if now < expires_at), None)


def delete(connection: Connection, digest: str) -> None:
    bulk.write(connection, bulk.delete(tables.sessions, [(digest,)]))
