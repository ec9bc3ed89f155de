"""Reads the chunks of a run's streams."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure_server.core.changes import RESETS, Chunk
from perdure_server.store import bulk, tables

_LARGEST_BATCH = 256
_column = tables.chunks.c
_OF_RUN = _column.run_id == sa.bindparam("run_id")
_NAMES_LISTED = 100
_NEXT_NAME = (
    sa.select(_column.stream)
    .where(_OF_RUN, _column.stream > sa.bindparam("after"))
    .order_by(_column.stream)
    .limit(1)
)


@cache
def _query(*, backwards: bool, of_stage: bool) -> sa.Select[*tuple[Any, ...]]:
    offset = sa.bindparam("start", type_=sa.BigInteger)
    query = sa.select(tables.chunks).where(
        _OF_RUN,
        _column.stream == sa.bindparam("stream"),
        _column.offset < offset if backwards else _column.offset > offset,
        *[_column.stage == sa.bindparam("stage")] * of_stage,
    )
    return query.order_by(_column.offset.desc() if backwards else _column.offset).limit(sa.bindparam("limit"))


def scan(
    connection: Connection,
    run_id: str,
    stream: str,
    start: int,
    *,
    backwards: bool = False,
    stage: str | None = None,
) -> Iterator[Chunk]:
    """Yield a stream's rows beyond the offset `start`, in either direction. With `stage`, yield only that stage's.

    The rows are read in batches, each as large as the sizes of the rows so far allow.
    """
    query, limit = _query(backwards=backwards, of_stage=stage is not None), 32
    while True:
        given = {"run_id": run_id, "stream": stream, "stage": stage, "start": start, "limit": limit}
        rows = list(map(Chunk._make, bulk.read(connection, tables.chunks, query, given)))
        yield from rows
        if len(rows) < limit:
            return
        start, limit = rows[-1].offset, _LARGEST_BATCH if max(len(row.json) for row in rows) < 4096 else 32


def last_up_to(
    connection: Connection, run_id: str, stream: str, offset: int, stage: str | None = None
) -> Chunk | None:
    given = {"run_id": run_id, "stream": stream, "stage": stage, "start": offset + 1, "limit": 1}
    rows = bulk.read(connection, tables.chunks, _query(backwards=True, of_stage=stage is not None), given)
    return Chunk._make(rows[0]) if rows else None


def stream_names(connection: Connection, run_id: str) -> list[str]:
    """Return the names of the run's first hundred streams, in order."""
    names = [RESETS]
    while len(names) <= _NAMES_LISTED and (
        name := connection.scalar(_NEXT_NAME, {"run_id": run_id, "after": names[-1]})
    ):
        names.append(name)
    return names[1:]
