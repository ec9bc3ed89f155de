"""Reads receipts, which let the server recognise a repeated request and send the same reply."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection

from perdure_server.store import bulk, tables


class Receipt(NamedTuple):
    """The stored reply to a request. `digest` tells a true repeat from another request that reuses the id."""

    app: str
    request_id: str
    digest: str
    answer: bytes
    created_at: float


def receipts(connection: Connection, keys: Collection[tuple[str, str]]) -> dict[tuple[str, str], Receipt]:
    return {(row[0], row[1]): Receipt(*row) for row in bulk.select(connection, tables.receipts, list(keys))}
