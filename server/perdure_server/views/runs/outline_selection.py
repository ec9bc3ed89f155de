"""Selects the stages that an outline shows of a run that is too large to show whole."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from perdure._shared.enums import StageStatus
from perdure_server.core.model.run import Run
from perdure_server.store import tables
from perdure_server.views.reader import ViewReader
from perdure_server.views.stage_rows import StatusCount, present_in
from perdure_server.views.waiting import urgency

# The most stages of each status that are selected.
_QUOTAS = {
    StageStatus.STALLED: 10,
    StageStatus.WAITING_FOR_APPROVAL: 10,
    StageStatus.FAILED: 10,
    StageStatus.RETRY_SCHEDULED: 5,
    StageStatus.WAITING_FOR_SIGNAL: 5,
    StageStatus.RUNNING: 5,
    StageStatus.UPSTREAM_FAILED: 2,
    StageStatus.CANCELLED: 2,
    StageStatus.SKIPPED: 2,
}
_DEFAULT_QUOTA = 3
# If a run has at most this many top-level stages, all of them are candidates, since they show its overall
# shape.
_SMALL_TOP_LEVEL = 15
_MOST_ANCESTORS = 6

_stage = tables.stages.c


class _Candidate(NamedTuple):
    position: int
    parent: int | None


def select_stages(
    reader: ViewReader, run: Run, by_status: Mapping[StageStatus, StatusCount], room: int
) -> set[int]:
    """Return the positions of at most `room` stages. Each stage brings its nearest ancestors, as far as they fit."""
    candidates = list(_candidates(reader, run, by_status))
    parents = _parents_of(reader, run, candidates)
    chosen: set[int] = set()

    for candidate in candidates:
        lineage = [each for each in _lineage(candidate.position, parents) if each not in chosen]
        chosen.update(lineage[: room - len(chosen)])
    return chosen


def _candidates(
    reader: ViewReader, run: Run, by_status: Mapping[StageStatus, StatusCount]
) -> Iterator[_Candidate]:
    """Yield stages in order of preference. Every status gets one stage before any status gets a second."""
    if run.failed_position is not None:
        yield from _find(reader, run, _stage.position == run.failed_position, 1)

    groups = [
        _of_status(reader, run, by_status[status])
        for status in urgency.STATUSES_MOST_URGENT_FIRST
        if status in by_status
    ]
    yield from (group[0] for group in groups)

    top_level = _find(reader, run, _stage.parent.is_(None), _SMALL_TOP_LEVEL + 1)
    if len(top_level) <= _SMALL_TOP_LEVEL:
        yield from top_level
    for group in groups:
        yield from group[1:]


def _of_status(reader: ViewReader, run: Run, count: StatusCount) -> list[_Candidate]:
    """Return a few stages of one status, usually the oldest.

    For COMPLETED they are the newest. For READY, the stages whose handler no worker offers come first.
    """
    quota = _QUOTAS.get(count.status, _DEFAULT_QUOTA)
    if count.status is StageStatus.COMPLETED:
        return _find(reader, run, count.matches, quota, _stage.position.desc())

    found = _find(reader, run, count.matches, quota)
    if count.status is StageStatus.READY:
        return _find(reader, run, count.matches & _stage.route.not_in(list(reader.served)), quota) + found
    return found


def _find(
    reader: ViewReader, run: Run, condition: sa.ColumnElement[bool], count: int, order: Any = _stage.position
) -> list[_Candidate]:
    query = sa.select(_stage.position, _stage.parent).where(present_in(run), condition)
    return [_Candidate(*row) for row in reader.connection.execute(query.order_by(order).limit(count))]


def _parents_of(reader: ViewReader, run: Run, candidates: list[_Candidate]) -> dict[int, int | None]:
    """Return the parent's position for each candidate, and for each of the candidates' nearest ancestors."""
    parents = dict(candidates)
    for _ in range(_MOST_ANCESTORS):
        if unknown := {each for each in parents.values() if each is not None and each not in parents}:
            parents.update(_find(reader, run, _stage.position.in_(sorted(unknown)), len(unknown)))
    return parents


def _lineage(position: int | None, parents: Mapping[int, int | None]) -> Iterator[int]:
    while position is not None and position in parents:
        yield position
        position = parents[position]
