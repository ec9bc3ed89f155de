"""Stores every value that was ever a secret of a run, or of a run that gave it a payload, so that views can mask them.

A run that inherits secrets gets a copy of the other run's rows if those are few. Otherwise it gets a single row that
refers to the other run, whose rows are then kept, even after its deletion, for as long as any run refers to them. A run
refers only to older runs, so that two runs never keep each other's rows for ever.

An entity's state counts as a run, but its rows are replaced by each call, so that it keeps only the secrets that it
contains. So no run may refer to those rows. Only a state with too many secrets to search for is referred to. All its
later calls then have too many as well, so its rows are never replaced again.
"""

from collections import defaultdict
from collections.abc import Callable, Container
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure._shared import limits
from perdure_server.core.changes import Changes, Inheritance, Transfer
from perdure_server.core.payloads import PayloadKey
from perdure_server.store import bulk, tables
from perdure_server.store.encryption import cipher

# A run's rows by digest. Each is a secret, or else the id of a run that the row refers to.
_Rows = dict[str, tuple[bytes, str | None]]

# Given the JSON of some secrets, and texts or keys of payloads, returns the secrets that occur in those.
FindSecrets = Callable[[list[str], tuple[str | PayloadKey, ...]], Container[str]]


class _Amount(NamedTuple):
    rows: int
    size: int

    def holds(self, rows: _Rows) -> bool:
        return len(rows) <= self.rows and sum(len(secret) for secret, _ in rows.values()) <= self.size


_FEW = _Amount(8, 4 * limits.KIB)
_SPARE_IN_STATE = _Amount(16, 16 * limits.KIB)
# The most secrets that the commit loop searches for.
_SEARCHED = _Amount(500, 128 * limits.KIB)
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
        rows_left, bytes_left = rows_left - count, bytes_left - size + count * cipher.of(connection).overhead
        if rows_left < 0 or bytes_left < 0:
            return None

        found = bulk.select(connection, tables.masks, [(run_id,)])
        by_digest |= {digest: secret.decode() for _, digest, secret, source in found if source is None}
        unread += (sources := {source for *_, source in found if source is not None} - seen)
        seen |= sources
    return [by_digest[digest] for digest in sorted(by_digest)]


def writes(connection: Connection, changes: Changes, find: FindSecrets) -> list[bulk.Write]:
    """Return the writes for a transaction's new secrets, and for the secrets that its runs inherit."""
    rows = _MaskRows(connection, {each.source for each in changes.inherited_masks})
    for run_id, secret_json in changes.masks:
        digest = cipher.of(connection).digest(secret := secret_json.encode())
        rows.new[run_id][digest] = (secret, None)
    for each in changes.inherited_masks:
        rows.inherit(each, find)

    new = [(run_id, digest, *row) for run_id, some in rows.new.items() for digest, row in some.items()]
    dropped = [(run_id, digest) for run_id, some in rows.dropped.items() for digest in some]
    return [bulk.upsert(tables.masks, new), bulk.delete(tables.masks, dropped)]


class _MaskRows:
    """The table of masks, with one transaction's changes to it."""

    def __init__(self, connection: Connection, sources: set[str]) -> None:
        self.new: dict[str, _Rows] = defaultdict(dict)
        self.dropped: dict[str, _Rows] = defaultdict(dict)
        self._connection = connection
        # The stored rows of each run that has been looked at, by the limit with which they were read.
        self._stored: dict[tuple[str, int | None], _Rows] = {}
        keys = [(each,) for each in sources]
        have_some = {
            row[0] for row in bulk.first_rows(connection, tables.masks, ("run_id",), keys, ("digest",))
        }
        self._have_none = sources - have_some

    def inherit(self, inheritance: Inheritance, find: FindSecrets) -> None:
        heir, source, given, transfer = inheritance
        if heir == source or (source in self._have_none and source not in self.new):
            return

        is_narrowed = transfer is Transfer.BETWEEN_RUNS and bool(given) and self._exceeds(heir, _FEW)
        must_read = is_narrowed or transfer is not Transfer.BETWEEN_RUNS
        if not must_read or (secrets := self._secrets_within(source, _SEARCHED)) is None:
            self._pass_on(heir, source)
            return

        if transfer is Transfer.TO_STATE:
            self.dropped[heir] |= self._rows(heir, None)
            self.new[heir] = {}
            # A state's secrets are among those of its call. To save searches, a few that it lacks may gather.
            is_narrowed = not _SPARE_IN_STATE.holds(secrets)
        if is_narrowed:
            found = find([secret.decode() for secret, _ in secrets.values()], given)
            secrets = {digest: row for digest, row in secrets.items() if row[0].decode() in found}
        for digest, row in secrets.items():
            self._add(heir, digest, row)

    def _add(self, heir: str, digest: str, row: tuple[bytes, str | None]) -> None:
        self.new[heir][digest] = row
        self.dropped[heir].pop(digest, None)

    def _pass_on(self, heir: str, source: str) -> None:
        seen, unvisited = {heir, source}, [source]
        while unvisited:
            source = unvisited.pop()
            if source < heir and self._exceeds(source, _FEW):
                self._add(heir, source, (b"", source))
                continue
            for digest, (secret, referred) in self._rows(source, None).items():
                if referred is None:
                    self._add(heir, digest, (secret, None))
                elif referred not in seen:
                    seen.add(referred)
                    unvisited.append(referred)

    def _secrets_within(self, run_id: str, most: _Amount) -> _Rows | None:
        """Return the run's secrets, with those of the runs that it refers to, or None if they are more than this."""
        secrets: _Rows = {}
        seen, unvisited = {run_id}, [run_id]
        while unvisited:
            rows = self._rows(unvisited.pop(), most.rows + 1)
            secrets |= {digest: row for digest, row in rows.items() if row[1] is None}
            unvisited += (referred := {each for _, each in rows.values() if each is not None} - seen)
            seen |= referred
            if not (most.holds(rows) and most.holds(secrets)) or len(seen) > most.rows:
                return None
        return secrets

    def _exceeds(self, run_id: str, amount: _Amount) -> bool:
        return len(self.new[run_id]) > amount.rows or not amount.holds(self._rows(run_id, amount.rows + 1))

    def _rows(self, run_id: str, limit: int | None) -> _Rows:
        """Return the run's rows: all of them, or at least `limit`."""
        dropped = self.dropped[run_id]
        if (
            key := (run_id, limit and limit + len(dropped))
        ) not in self._stored and run_id not in self._have_none:
            query = sa.select(tables.masks).where(_mask.run_id == run_id).limit(key[1])
            # During a rekey, a stored digest may have been made with the old key, and must not be copied.
            digest_of = cipher.of(self._connection).digest
            self._stored[key] = {
                source or digest_of(secret): (secret, source)
                for _, _, secret, source in bulk.read(self._connection, tables.masks, query)
            }
        stored = self._stored.get(key, {})
        return {digest: row for digest, row in stored.items() if digest not in dropped} | self.new[run_id]
