"""Reads a run's stage rows for views, without loading the run, and a bounded number of bytes at a time."""

from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any, NamedTuple

import sqlalchemy as sa

from perdure._shared.enums import StageStatus
from perdure._shared.errors import NotFound
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.store import bulk, row_format, tables
from perdure_server.views.batches import WideTable
from perdure_server.views.reader import ViewReader

# A caller may stop early, so the first statement reads few rows, and each later one reads twice as many.
_FIRST_ROWS, _MOST_ROWS = 64, 512
_POSITIONS_PER_QUERY = 5_000

_column, _child = tables.stages.c, tables.stages.alias().c
_STAGES = WideTable(tables.stages, "state", "spec")

# These statements are built once, since building a statement takes longer than running it on a few rows.
_OF_RUN = _STAGES.query.where(_column.run_id == sa.bindparam("run_id"), sa.not_(_column.removed)).order_by(
    _column.position
)
_AT_POSITIONS = _OF_RUN.where(_column.position.in_(sa.bindparam("positions", expanding=True)))
_NEXT = _OF_RUN.where(_column.position >= sa.bindparam("first")).limit(sa.bindparam("count"))
_NEXT_CHILDREN = _NEXT.where(_column.parent == sa.bindparam("parent"))
_STALLED = sa.select(_column.run_id).where(
    sa.text(tables.NEEDS_A_PERSON), _column.status == StageStatus.STALLED.value
)
_STALLED_IN_RUN = _STALLED.where(
    _column.app == sa.bindparam("app"), _column.run_id == sa.bindparam("run_id")
).limit(1)


SqlCondition = sa.ColumnElement[bool]

HAS_CHILDREN = sa.exists(_child.position).where(
    _child.run_id == _column.run_id, _child.parent == _column.position
)


class StatusCount(NamedTuple):
    """How many of a run's stages have one status, and the first and last of their positions."""

    status: StageStatus
    total: int
    first: int
    last: int

    @property
    def matches(self) -> SqlCondition:
        """Match these stages. The range of positions spares the database a scan of the rest of the run."""
        return (_column.status == self.status.value) & _column.position.between(self.first, self.last)


def count_by_status(reader: ViewReader, run: Run) -> dict[StageStatus, StatusCount]:
    figures = (sa.func.count(), sa.func.min(_column.position), sa.func.max(_column.position))
    query = sa.select(_column.status, *figures).where(present_in(run)).group_by(_column.status)
    counts = (StatusCount(StageStatus(status), *rest) for status, *rest in reader.connection.execute(query))
    return {count.status: count for count in counts}


def present_in(run: Run) -> SqlCondition:
    """Match the run's stages, except those that a rerun has removed."""
    return (_column.run_id == run.id) & sa.not_(_column.removed)


def needing_a_person(
    reader: ViewReader, status: StageStatus, after: tuple[str, int], count: int
) -> list[tuple[str, int]]:
    """Return the next stages that are STALLED, or WAITING_FOR_APPROVAL, each as its run's id and its position."""
    query = (
        sa.select(_column.run_id, _column.position)
        .where(_column.app == reader.app, sa.text(tables.NEEDS_A_PERSON), _column.status == status.value)
        .where(sa.tuple_(_column.run_id, _column.position) > after)
        .order_by(_column.run_id, _column.position)
    )
    return [(run_id, position) for run_id, position in reader.connection.execute(query.limit(count))]


def stalled_runs(reader: ViewReader) -> sa.Select[Any]:
    """Return a query for the ids of the application's runs that have a STALLED stage."""
    return _STALLED.where(_column.app == reader.app)


def is_stalled(reader: ViewReader, run: Run) -> bool:
    return reader.connection.scalar(_STALLED_IN_RUN, {"app": run.app, "run_id": run.id}) is not None


def children_of(*parents: int) -> SqlCondition:
    return _column.parent.in_(parents)


def at_position(reader: ViewReader, run: Run, position: int) -> Stage:
    for row in bulk.select(reader.connection, tables.stages, [(run.id, position)]):
        if not (stage := row_format.to_stage(row)).removed:
            return stage
    raise NotFound(f"run {run.id} has no stage at position {position}")


def at_positions(reader: ViewReader, run: Run, positions: Collection[int]) -> Iterator[list[Stage]]:
    """Yield batches of the stages at these positions, in order. Pass no more than a few hundred positions."""
    values = {"run_id": run.id, "positions": sorted(positions)}
    found = reader.connection.execute(_AT_POSITIONS, values).all() if positions else []
    for batch in _STAGES.batches(reader.connection, found):
        yield list(map(row_format.to_stage, batch))


def batches(reader: ViewReader, run: Run, *conditions: SqlCondition, first: int = 0) -> Iterator[list[Stage]]:
    """Yield batches of the matching stages from position `first` on, in order. Rows are read only as needed."""
    return _batches(reader, _NEXT.where(*conditions), first, run_id=run.id)


def children(reader: ViewReader, run: Run, parent: Stage) -> Iterator[Stage]:
    return chain.from_iterable(_batches(reader, _NEXT_CHILDREN, 0, run_id=run.id, parent=parent.position))


def _batches(
    reader: ViewReader, query: sa.Select[Any], first: int, **values: object
) -> Iterator[list[Stage]]:
    count = _FIRST_ROWS
    while True:
        found = reader.connection.execute(query, {"first": first, "count": count, **values}).all()
        for batch in _STAGES.batches(reader.connection, found):
            yield list(map(row_format.to_stage, batch))
        if len(found) < count:
            return
        first, count = found[-1].position + 1, min(2 * count, _MOST_ROWS)


def each(reader: ViewReader, run: Run, *conditions: SqlCondition, first: int = 0) -> Iterator[Stage]:
    return chain.from_iterable(batches(reader, run, *conditions, first=first))


def positions(
    reader: ViewReader, run: Run, count: int, *conditions: SqlCondition, offset: int = 0
) -> list[int]:
    query = sa.select(_column.position).where(present_in(run), *conditions).order_by(_column.position)
    return list(reader.connection.scalars(query.offset(offset).limit(count)))


def last_children(
    reader: ViewReader, run: Run, parent: int, count: int, *conditions: SqlCondition
) -> list[int]:
    """Return the positions of the last matching children of the stage at position `parent`, the latest first."""
    query = sa.select(_column.position).where(present_in(run), children_of(parent), *conditions)
    return list(reader.connection.scalars(query.order_by(_column.position.desc()).limit(count)))


def among(wanted: Collection[int]) -> Iterator[SqlCondition]:
    """Yield conditions, one for each query, that together match the wanted positions.

    Where the positions are dense, a condition is a range, so it also matches the unwanted positions in between.
    """
    ordered = sorted(wanted)
    for start in range(0, len(ordered), _POSITIONS_PER_QUERY):
        some = ordered[start : start + _POSITIONS_PER_QUERY]
        is_dense = some[-1] - some[0] < 2 * len(some)
        yield _column.position.between(some[0], some[-1]) if is_dense else _column.position.in_(some)


def names(reader: ViewReader, run: Run, wanted: Collection[int]) -> dict[int | None, str]:
    query = sa.select(_column.position, _column.name).where(_column.run_id == run.id)
    return {
        row[0]: row[1] for some in among(wanted) for row in reader.connection.execute(query.where(some)).all()
    }


def without_large_fields(stage: Stage) -> Stage:
    """Drop the stage's definition, errors and approval, so that many stages fit in memory at once."""
    stage.spec = b""
    stage.error = stage.stop_error = stage.approval = None
    return stage
