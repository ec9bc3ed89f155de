"""Reads payloads: the inputs, outputs and other JSON values that belong to stages, signals and snapshots."""

from collections.abc import Collection, Mapping

from sqlalchemy import Connection

from perdure_server.core import hints
from perdure_server.core.changes import Copy
from perdure_server.core.payloads import PayloadKey
from perdure_server.store import bulk, inline, tables

SMALL_PAYLOAD_BYTES = 4096


def payloads(connection: Connection, keys: Collection[PayloadKey], only: str = "") -> dict[PayloadKey, str]:
    """Return the stored payloads, with their hints attached.

    `only` is a further SQL condition, as in `bulk.select`, which every inline payload must be small enough to meet.
    """
    found = dict(inline.payloads(connection, keys))
    rows = bulk.select(connection, tables.payloads, [key for key in keys if key not in found], only=only)
    for run_id, position, kind, text, hinted in rows:
        found[run_id, position, kind] = hints.attach(text, hinted)
    return found


def small_payloads(connection: Connection, keys: Collection[PayloadKey]) -> dict[PayloadKey, str]:
    """Return only the payloads whose JSON and hints together take at most `SMALL_PAYLOAD_BYTES`."""
    both = " + ".join(bulk.size_sql(connection, column) for column in ("found.json", "found.hints"))
    return payloads(connection, keys, f"{both} <= {SMALL_PAYLOAD_BYTES}")


def copies(connection: Connection, wanted: Mapping[PayloadKey, Copy]) -> dict[PayloadKey, str]:
    """Read the original of each copy, and return the texts under the keys of the copies."""
    originals = payloads(connection, {copy.original for copy in wanted.values()})
    return {key: originals[copy.original] for key, copy in wanted.items()}
