"""Cursors that separate the log lines already stored at some instant from the lines stored later.

A caller follows a log by passing back the cursor of its last reply. The protocol calls a cursor a `mark`.

On SQLite, one writer commits lines in the order of their ids, so the last id is enough. Servers that share
PostgreSQL make ids concurrently, and a lower id can commit later. There, a cursor also contains the database
snapshot that it was read in, and a recent line counts as new if its transaction was not visible in that database
snapshot.
"""

import re
from dataclasses import dataclass
from typing import Self

import sqlalchemy as sa

from perdure._shared.errors import InvalidRequest
from perdure_server.core.ids import Ids
from perdure_server.store import tables
from perdure_server.views.reader import ViewReader

# A line commits less than this long after its id is made, since the database ends a frozen server's transaction
# after 20 s. So a follower's query never needs to look further back.
_COMMIT_SECONDS = 60

_CURSOR_TEXT = re.compile(r"after:([0-9a-f]{0,26})((?::[0-9]{1,10})*)")
_log = tables.logs.c

# A row's `xmin` has only the low 32 bits of its transaction's id, so ids are compared modulo 2**32.
_XID_MODULUS = 2**32
_WRITTEN_BY = sa.literal_column(f"{tables.logs.name}.xmin::text::bigint", sa.BigInteger)


@dataclass(frozen=True)
class LogCursor:
    # Every line up to this id had been committed when the cursor was made.
    committed_id: str
    # The database snapshot, on PostgreSQL only. It could not see any transaction from `next_transaction` on, nor
    # the earlier `open_transactions`, which had not yet committed.
    next_transaction: int | None = None
    open_transactions: tuple[int, ...] = ()

    @classmethod
    def current(cls, reader: ViewReader, run_id: str) -> Self:
        if not _is_postgresql(reader):
            newest = sa.select(sa.func.max(_log.id)).where(_log.app == reader.app, _log.run_id == run_id)
            return cls(reader.connection.scalar(newest) or "")

        snapshot = reader.connection.exec_driver_sql("SELECT txid_current_snapshot()::text").scalar_one()
        _, following, *still_open = (int(number) % _XID_MODULUS for number in re.findall("[0-9]+", snapshot))
        return cls(Ids.first_at(reader.now - _COMMIT_SECONDS), following, tuple(still_open))

    @classmethod
    def parse(cls, text: str, field: str) -> Self:
        found = _CURSOR_TEXT.fullmatch(text)
        if found is None:
            raise InvalidRequest(f"{field} must be empty, or the mark of an earlier reply")

        numbers = [int(number) for number in found[2].split(":")[1:]]
        return cls(found[1], numbers[0] if numbers else None, tuple(numbers[1:]))

    def __str__(self) -> str:
        numbers = () if self.next_transaction is None else (self.next_transaction, *self.open_transactions)
        return ":".join(["after", self.committed_id, *map(str, numbers)])

    def stored_later(self, reader: ViewReader, line_id: sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
        """Match the lines that were stored after this cursor was made."""
        is_recent = line_id > self.committed_id
        if self.next_transaction is None or not _is_postgresql(reader):
            return is_recent

        began_later = (_WRITTEN_BY - self.next_transaction + _XID_MODULUS) % _XID_MODULUS < _XID_MODULUS // 2
        return is_recent & (began_later | _WRITTEN_BY.in_(self.open_transactions))


def _is_postgresql(reader: ViewReader) -> bool:
    return reader.connection.dialect.name == "postgresql"
