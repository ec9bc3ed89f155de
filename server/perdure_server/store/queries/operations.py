"""Stores a large operation, whose writes are too many for one transaction but must still take effect atomically.

The writes are first saved as *pieces*: encoded groups of writes, which change nothing yet. One transaction then
commits the operation by writing the rows of its runs, each marked with the operation's id. After that, any server
can apply the pieces, one in each transaction. Nobody reads the contents of a marked run, and the marks are removed
only after the last piece, so nobody sees a half-applied operation.
"""

import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from operator import length_hint
from typing import Any

import sqlalchemy as sa
from pydantic_core import from_json, to_json
from sqlalchemy import Connection

from perdure_server.store import bulk, tables
from perdure_server.store.bulk import Action, Write
from perdure_server.store.row_format import Row

# The cost of writing one row, in addition to its bytes, in the units of `Changes.cost`.
_ROW_COST = 1_024
_RUNS_AT_ONCE = 1_000
_PIECES_AT_ONCE = 8

_operation, _piece, _run = tables.operations.c, tables.pieces.c, tables.runs.c


def split(writes: Iterable[Write], max_cost: int) -> Iterator[bytes]:
    """Encode the writes as pieces, each of which costs up to about `max_cost`."""
    piece: list[Write] = []
    budget = max_cost
    for write in writes:
        rows: list[Row] = []
        for row in write.rows:
            rows.append(row)
            if (budget := budget - _ROW_COST - write.weight - sum(map(length_hint, row))) <= 0:
                yield _encode([*piece, write._replace(rows=rows)])
                piece, rows, budget = [], [], max_cost
        if rows:
            piece.append(write._replace(rows=rows))
    if piece:
        yield _encode(piece)


def store(connection: Connection, operation_id: str, pieces: Iterable[tuple[int, bytes]], now: float) -> None:
    """Save numbered pieces of an operation that is not committed yet."""
    bulk.write(
        connection,
        bulk.upsert(tables.operations, [(operation_id, False, now)]),
        bulk.insert(tables.pieces, [(operation_id, *piece) for piece in pieces]),
    )


def commit(connection: Connection, operation_id: str, piece_count: int, now: float) -> bool:
    """Mark the operation as committed. Return False if pieces are missing because they were discarded as abandoned."""
    _lock(connection, operation_id)
    stored = sa.select(sa.func.count()).where(_piece.operation == operation_id)
    if connection.scalar(stored) != piece_count:
        return False
    bulk.write(connection, bulk.upsert(tables.operations, [(operation_id, True, now)]))
    return True


def apply_next(connection: Connection, operation_id: str, now: float) -> bool:
    """Apply a committed operation's next piece or, after the last piece, clear the `operation` column of its runs.

    Return whether more remains.
    """
    # A failover may have lost the operation's commit and kept its pieces.
    if not any(is_committed for _, is_committed, _ in _lock(connection, operation_id)):
        return False

    first = sa.select(tables.pieces).where(_piece.operation == operation_id).order_by(_piece.number).limit(1)
    for _, number, data in bulk.read(connection, tables.pieces, first):
        bulk.write(connection, *_decode(data), bulk.delete(tables.pieces, [(operation_id, number)]))
        return True

    marked = sa.select(_run.id).where(_run.operation == operation_id).limit(_RUNS_AT_ONCE)
    unmark = sa.update(tables.runs).where(_run.id.in_(marked)).values(operation=None, busy_until=now)
    if connection.execute(unmark).rowcount == _RUNS_AT_ONCE:
        return True
    bulk.write(connection, bulk.delete(tables.operations, [(operation_id,)]))
    return False


def committed(connection: Connection) -> list[str]:
    """Return the ids of the operations that are committed but not fully applied."""
    # Reading the whole table is cheap, since it contains only the operations that are in progress.
    return [
        each for each, is_committed, _ in connection.execute(sa.select(tables.operations)) if is_committed
    ]


def give_up(connection: Connection, operation_id: str) -> None:
    """Make an uncommitted operation look abandoned, so that the next purge discards its pieces."""
    uncommitted = sa.update(tables.operations).where(
        _operation.id == operation_id, sa.not_(_operation.committed)
    )
    connection.execute(uncommitted.values(changed_at=0))


def discard_abandoned(connection: Connection, before: float) -> int:
    """Delete a few rows of an uncommitted operation that has not changed since `before`. Return how many."""
    abandoned = sa.select(_operation.id).where(sa.not_(_operation.committed), _operation.changed_at < before)
    operation_id = connection.scalar(abandoned.limit(1).with_for_update(skip_locked=True))
    if operation_id is None:
        return 0

    numbers = sa.select(_piece.number).where(_piece.operation == operation_id).limit(_PIECES_AT_ONCE)
    keys = [(operation_id, number) for number in connection.scalars(numbers)]
    bulk.write(
        connection,
        bulk.delete(tables.pieces, keys) if keys else bulk.delete(tables.operations, [(operation_id,)]),
    )
    return len(keys) or 1


def set_busy_until(connection: Connection, run_ids: Collection[str], time: float) -> None:
    for run_id in sorted(run_ids):
        connection.execute(sa.update(tables.runs).where(_run.id == run_id).values(busy_until=time))


def _lock(connection: Connection, operation_id: str) -> Sequence[Sequence[Any]]:
    """Lock and return the operation's row, if it has one."""
    return bulk.select(connection, tables.operations, [(operation_id,)], "FOR UPDATE")


def _encode(writes: Sequence[Write]) -> bytes:
    """Encode one piece. Its rows follow their tables' column order, so a migration must leave no piece unapplied."""
    plain = [(write.action, write.table.name, write.unchanged, write.rows) for write in writes]
    return zlib.compress(to_json(plain, bytes_mode="hex"), level=1)


def _decode(data: bytes) -> Iterator[Write]:
    for action, name, unchanged, rows in from_json(zlib.decompress(data)):
        table = tables.metadata.tables[name]
        if action in (Action.INSERT, Action.UPSERT):
            binary = [
                index for index, column in enumerate(table.columns) if isinstance(column.type, sa.LargeBinary)
            ]
            for index in binary:
                for row in rows:
                    row[index] = None if row[index] is None else bytearray.fromhex(row[index])
        yield Write(Action(action), table, rows, tuple(unchanged))
