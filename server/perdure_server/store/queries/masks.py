"""Stores every value that was ever a secret of a run, or of a run that gave it a payload, so that views can mask them.

A run that inherits secrets gets a copy of the other run's rows if those are few. Otherwise it gets a single row that
refers to the other run, whose rows are then kept, even after its deletion, for as long as any run refers to them. A run
refers only to older runs, so that two runs never keep each other's rows for ever. An entity's state counts as a run.
"""

import hashlib
from collections import defaultdict

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure._shared import limits
from perdure_server.core.changes import Changes
from perdure_server.store import bulk, tables
from perdure_server.store.row_format import Row

# A run's rows by digest. Each is a secret, or else the id of a run that the row refers to.
_Rows = dict[str, tuple[bytes, str | None]]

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
    """Return the rows for a transaction's new secrets, and for the secrets that its runs inherit."""
    inheritance = _Inheritance(connection, {source for _, source in changes.inherited_masks})
    for run_id, secret_json in changes.masks:
        digest = hashlib.sha256(secret := secret_json.encode()).hexdigest()
        inheritance.new[run_id][digest] = (secret, None)
    for heir, source in changes.inherited_masks:
        inheritance.pass_on(heir, source)
    return [
        (run_id, digest, *row) for run_id, rows in inheritance.new.items() for digest, row in rows.items()
    ]


class _Inheritance:
    def __init__(self, connection: Connection, sources: set[str]) -> None:
        self.new: dict[str, _Rows] = defaultdict(dict)
        self._connection = connection
        # The stored rows of each run that has been looked at: the first few, or all of them.
        self._first: dict[str, _Rows] = {}
        self._all: dict[str, _Rows] = {}
        keys = [(each,) for each in sources]
        have_some = {
            row[0] for row in bulk.first_rows(connection, tables.masks, ("run_id",), keys, ("digest",))
        }
        self._have_none = sources - have_some

    def pass_on(self, heir: str, source: str) -> None:
        seen, unvisited = {heir, source}, [source] if heir != source else []
        while unvisited:
            source = unvisited.pop()
            if source in self._have_none and source not in self.new:
                continue
            if source < heir and self._has_many(source):
                self.new[heir][source] = (b"", source)
                continue
            for digest, (secret, referred) in (
                self._stored(source, self._all, None) | self.new[source]
            ).items():
                if referred is None:
                    self.new[heir][digest] = (secret, None)
                elif referred not in seen:
                    seen.add(referred)
                    unvisited.append(referred)

    def _has_many(self, run_id: str) -> bool:
        if len(self.new[run_id]) > _FEW_ROWS:
            return True
        rows = self._stored(run_id, self._first, _FEW_ROWS + 1) | self.new[run_id]
        return len(rows) > _FEW_ROWS or sum(len(secret) for secret, _ in rows.values()) > _FEW_BYTES

    def _stored(self, run_id: str, cache: dict[str, _Rows], limit: int | None) -> _Rows:
        if run_id not in cache and run_id not in self._have_none:
            query = sa.select(_mask.digest, _mask.secret, _mask.source_id).where(_mask.run_id == run_id)
            found = self._connection.execute(query.limit(limit))
            cache[run_id] = {digest: (secret, source) for digest, secret, source in found}
        return cache.get(run_id, {})
