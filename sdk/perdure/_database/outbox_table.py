"""The queries on the rows of one outbox."""

import time
from collections.abc import Collection, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.orm import Session, scoped_session

from perdure._database import outbox_requests
from perdure._database.database import Database
from perdure._database.tables import outbox, relays
from perdure._shared import limits
from perdure._shared.errors import InvalidRequest, NotFound
from perdure.v1.run_service_pb2 import StartRunsResponse
from perdure.v1.transaction_service_pb2 import OutboxRequest

CLAIM_SECONDS = 5
# A relay renews its row in `relays` this often. A row that is three times as old is deleted.
ANNOUNCE_SECONDS = 5
_ROWS_PER_CLAIM = 200
_BYTES_PER_CLAIM = 8 * limits.MIB

Refusal = StartRunsResponse.Refusal
_column = outbox.c
_INSERT = sa.insert(outbox).inline()


class Claim(NamedTuple):
    # The requests by the ids of their rows, in order.
    requests: dict[int, OutboxRequest]
    until: float


class Refused(NamedTuple):
    id: int
    request: OutboxRequest
    written_at: float
    refusal: Refusal


class OutboxTable:
    def __init__(self, engine: Any, name: str, create_tables: bool) -> None:
        self.database = Database(engine, [outbox, relays], create_tables)
        self.name = name
        self._is_waiting = sa.and_(_column.outbox == name, _column.refused == 0)
        self._is_refused = sa.and_(_column.outbox == name, _column.refused == 1)

    def add(self, db: object, request: OutboxRequest) -> None:
        """Insert a row in the transaction of the application's connection or session."""
        data, connection = outbox_requests.encode(request), self._connection_of(db)
        if not self.database.is_reached_by(connection):
            raise InvalidRequest(f"db is not connected to the outbox's database, {self.database}")

        self.database.prepare_to_write(connection)
        row = {"outbox": self.name, "request": data, "request_bytes": len(data), "written_at": time.time()}
        connection.execute(_INSERT, row | {"claimed_until": 0, "refused": 0})

    def has_waiting(self, connection: sa.Connection) -> bool:
        with connection.begin():
            return connection.scalar(sa.select(_column.id).where(self._is_waiting).limit(1)) is not None

    def announce(self, connection: sa.Connection, owner: str) -> bool:
        """Record that this owner relays the outbox, and return whether no other does."""
        now, relay = time.time(), relays.c
        of_outbox = relay.outbox == self.name
        with connection.begin():
            connection.execute(
                sa.delete(relays).where(
                    of_outbox, (relay.owner == owner) | (relay.seen_at < now - 3 * ANNOUNCE_SECONDS)
                )
            )
            connection.execute(sa.insert(relays).values(outbox=self.name, owner=owner, seen_at=now))
        with connection.begin():
            return self._owner_count(connection) == 1

    def withdraw(self, connection: sa.Connection, owner: str) -> None:
        with connection.begin():
            connection.execute(sa.delete(relays).filter_by(outbox=self.name, owner=owner))

    def claim(self, connection: sa.Connection) -> Claim | None:
        """Claim the first waiting rows, unless another relay has claimed any of them, or another owner relays too.

        Every relay begins at the first row, so the rows keep their order even if a claim expires too early.
        """
        first = sa.select(_column.id, _column.request_bytes, _column.claimed_until).where(self._is_waiting)
        with connection.begin():
            rows = connection.execute(first.order_by(_column.id).limit(_ROWS_PER_CLAIM)).all()
            if rows and self._owner_count(connection) > 1:
                return None

        # A claim that ends after `latest` was made by a worker whose clock is wrong, so it is ignored.
        now = time.time()
        latest = now + 2 * CLAIM_SECONDS
        if not rows or any(now < row.claimed_until <= latest for row in rows):
            return None

        sizes = accumulate((row.request_bytes for row in rows), initial=0)
        ids = [row.id for row, before in zip(rows, sizes, strict=False) if before < _BYTES_PER_CLAIM]
        these = sa.and_(self._is_waiting, _column.id.in_(ids))
        is_free = sa.or_(_column.claimed_until <= now, _column.claimed_until > latest)
        until = now + CLAIM_SECONDS
        with connection.begin() as transaction:
            claimed = connection.execute(sa.update(outbox).where(these, is_free).values(claimed_until=until))
            if claimed.rowcount != len(ids):
                transaction.rollback()
                return None
            found = connection.execute(
                sa.select(_column.id, _column.request).where(these).order_by(_column.id)
            )
            return Claim({id: outbox_requests.decode(data) for id, data in found}, until)

    def settle(
        self, connection: sa.Connection, claim: Claim, done: Collection[int], refusals: Mapping[int, Refusal]
    ) -> None:
        """Delete the rows that have taken effect, mark those that were refused, and give up the claim on the rest."""
        with connection.begin():
            if done:
                connection.execute(sa.delete(outbox).where(_column.id.in_(done)))
            for id, refusal in refusals.items():
                values = {"refused": 1, "refusal": refusal.SerializeToString(), "claimed_until": 0}
                connection.execute(sa.update(outbox).where(_column.id == id).values(values))
            if rest := sorted(claim.requests.keys() - {*done, *refusals}):
                mine = sa.update(outbox).where(_column.id.in_(rest), _column.claimed_until == claim.until)
                connection.execute(mine.values(claimed_until=0))

    def refused(self, connection: sa.Connection, after: int, limit: int) -> list[Refused]:
        self.database.ensure_tables(connection)
        query = sa.select(_column.id, _column.request, _column.written_at, _column.refusal)
        query = query.where(self._is_refused, _column.id > after).order_by(_column.id).limit(limit)
        return [
            Refused(id, outbox_requests.decode(request), written_at, Refusal.FromString(refusal))
            for id, request, written_at, refusal in connection.execute(query)
        ]

    def retry(self, connection: sa.Connection, ids: Collection[int]) -> None:
        self._change_refused(connection, sa.update(outbox).values(refused=0, refusal=None), ids)

    def discard(self, connection: sa.Connection, ids: Collection[int]) -> None:
        self._change_refused(connection, sa.delete(outbox), ids)

    def _owner_count(self, connection: sa.Connection) -> int:
        return connection.scalar(sa.select(sa.func.count()).where(relays.c.outbox == self.name)) or 0

    def _change_refused(
        self, connection: sa.Connection, change: sa.Update | sa.Delete, ids: Collection[int]
    ) -> None:
        if not all(isinstance(each, int) for each in ids):
            raise TypeError(
                "give the ids of the rows, as in outbox.retry(*(row.id for row in outbox.refused()))"
            )
        self.database.ensure_tables(connection)
        with connection.begin():
            for id in sorted(set(ids)):
                if not connection.execute(change.where(self._is_refused, _column.id == id)).rowcount:
                    raise NotFound(f"the outbox has no refused row {id}")

    def _connection_of(self, db: object) -> sa.Connection:
        if isinstance(db, sa.Connection):
            return db
        if not isinstance(db, Session | scoped_session):
            raise TypeError(
                f"db must be a Connection or a Session, since the outbox has a sync engine, not a {type(db).__name__}"
            )
        try:
            return db.connection()
        except sa.exc.UnboundExecutionError:
            # The session has an engine for each of its models.
            return db.connection({"bind": self.database.engine})
