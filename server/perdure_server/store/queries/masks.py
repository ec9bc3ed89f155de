"""Stores every value that was ever a secret of a run, or of the run that started it, so that views can mask them.

A run that a workflow starts gets a copy of the starting run's rows if those are few. Otherwise it gets a single row
that refers to the starting run. That run's rows are then kept, even after its deletion, for as long as any run refers
to them.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure._shared import limits
from perdure_server.core.changes import Changes
from perdure_server.store import bulk, tables
from perdure_server.store.row_format import Row

_FEW_ROWS, _FEW_BYTES = 8, 4 * limits.KIB
_mask = tables.masks.c

# The limits on what is read for one run, including the rows of the runs that it refers to.
_MAX_ROWS, _MAX_BYTES = 50_000, 3 * limits.MIB
_sizes = (
    sa.select(sa.func.length(_mask.secret).label("size"))
    .where(_mask.run_id == sa.bindparam("run_id"))
    .limit(_MAX_ROWS + 1)
    .subquery()
)
_SIZE = sa.select(sa.func.count(), sa.func.sum(_sizes.c.size))


def secrets_of(connection: Connection, run_id: str) -> list[str] | None:
    """Return the JSON of each of the run's secrets, ordered by digest. Return None if they exceed the limits."""
    by_digest: dict[str, str] = {}
    seen, unread = {run_id}, [run_id]
    rows_left, bytes_left = _MAX_ROWS, _MAX_BYTES
    while unread:
        run_id = unread.pop()
        count, size = connection.execute(_SIZE, {"run_id": run_id}).one()
        if not count:
            continue
        rows_left, bytes_left = rows_left - count, bytes_left - size
        if rows_left < 0 or bytes_left < 0:
            return None

        found = bulk.select(connection, tables.masks, [(run_id,)])
        by_digest |= {digest: secret.decode() for _, digest, secret, source in found if source is None}
        unread += (sources := {source for *_, source in found if source is not None} - seen)
        seen |= sources
    return [by_digest[digest] for digest in sorted(by_digest)]


def new_rows(connection: Connection, changes: Changes) -> list[Row]:
    """Return the rows for a transaction's new secrets, and for the secrets that its new runs inherit."""
    by_run: dict[str, dict[str, Row]] = defaultdict(dict)
    for run_id, secret_json in changes.masks:
        digest = hashlib.sha256(secret := secret_json.encode()).hexdigest()
        by_run[run_id][digest] = (digest, secret, None)

    starters = sorted({starter for _, starter in changes.inherited_masks})
    have_some = bulk.first_rows(
        connection, tables.masks, ("run_id",), [(each,) for each in starters], ("digest",)
    )
    stored = {starter: _first_rows(connection, starter) for starter, _ in have_some}
    passed_on = {
        each: _to_pass_on(each, [*stored.get(each, []), *by_run[each].values()]) for each in starters
    }
    for run_id, starter in changes.inherited_masks:
        by_run[run_id] |= {row[0]: row for row in passed_on[starter]}
    return [(run_id, *row) for run_id, of_run in by_run.items() for row in of_run.values()]


def _first_rows(connection: Connection, run_id: str) -> list[Row]:
    query = sa.select(_mask.digest, _mask.secret, _mask.source_id).where(_mask.run_id == run_id)
    return list(connection.execute(query.limit(_FEW_ROWS + 1)))


def _to_pass_on(starter: str, rows: Sequence[Row]) -> Sequence[Row]:
    """Return the rows that a new run inherits: the starter's own rows if they are few, or else a reference to them."""
    if len(rows) <= _FEW_ROWS and sum(len(secret) for _, secret, _ in rows) <= _FEW_BYTES:
        return rows
    return [(starter, b"", starter)]
