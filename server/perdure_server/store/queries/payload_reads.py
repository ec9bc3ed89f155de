"""Reads payloads: the inputs, outputs and other JSON values that are stored apart from their stages."""

from collections.abc import Collection, Mapping

from sqlalchemy import Connection

from perdure_server.core import hints
from perdure_server.core.changes import Copy
from perdure_server.core.payloads import PayloadKey
from perdure_server.store import bulk, tables

SMALL_PAYLOAD_BYTES = 4096


def payloads(connection: Connection, keys: Collection[PayloadKey], only: str = "") -> dict[PayloadKey, str]:
    """Return the stored payloads, with their hints attached. `only` is a further SQL condition, as in `bulk.select`."""
    found = bulk.select(connection, tables.payloads, list(keys), only=only)
    return {
        (run_id, position, kind): hints.attach(text, hinted) for run_id, position, kind, text, hinted in found
    }


def small_payloads(connection: Connection, keys: Collection[PayloadKey]) -> dict[PayloadKey, str]:
    """Return only the payloads whose JSON and hints together take at most `SMALL_PAYLOAD_BYTES`."""
    both = " + ".join(bulk.size_sql(connection, column) for column in ("found.json", "found.hints"))
    return payloads(connection, keys, f"{both} <= {SMALL_PAYLOAD_BYTES}")


def copies(connection: Connection, wanted: Mapping[PayloadKey, Copy]) -> dict[PayloadKey, str]:
    """Read the original of each copy, and return the texts under the keys of the copies."""
    originals = payloads(connection, {copy.original for copy in wanted.values()})
    return {key: originals[copy.original] for key, copy in wanted.items()}
