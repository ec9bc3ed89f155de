"""Chooses the few stages that say the most about a large run. The database does the scanning."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from perdure._shared.enums import StageStatus
from perdure_server.core.model.run import Run
from perdure_server.store import tables
from perdure_server.views.reader import Look
from perdure_server.views.stage_rows import present_in

# How many stages of each status are worth showing, with the most telling status first.
_SHARES = {
    StageStatus.STALLED: 10,
    StageStatus.WAITING_FOR_APPROVAL: 10,
    StageStatus.FAILED: 10,
    StageStatus.RETRY_SCHEDULED: 5,
    StageStatus.WAITING_FOR_SIGNAL: 5,
    StageStatus.RUNNING: 5,
    StageStatus.READY: 3,
    StageStatus.SLEEPING: 3,
    StageStatus.SUSPENDED: 3,
    StageStatus.PENDING: 3,
    StageStatus.COMPLETED: 3,
    StageStatus.UPSTREAM_FAILED: 2,
    StageStatus.CANCELLED: 2,
    StageStatus.SKIPPED: 2,
}
# A top level of up to this many stages is the run's plan, and is shown whole.
_SMALL_PLAN = 15
_MOST_ANCESTORS = 6

_stage = tables.stages.c


class Tally(NamedTuple):
    """The stages of one status: how many, and the positions that they lie between."""

    total: int
    first: int
    last: int


class _Link(NamedTuple):
    position: int
    parent: int | None


def tallies(look: Look, run: Run) -> dict[StageStatus, Tally]:
    figures = (sa.func.count(), sa.func.min(_stage.position), sa.func.max(_stage.position))
    query = sa.select(_stage.status, *figures).where(present_in(run)).group_by(_stage.status)
    return {StageStatus(status): Tally(*rest) for status, *rest in look.connection.execute(query)}


def most_telling(look: Look, run: Run, by_status: Mapping[StageStatus, Tally], room: int) -> set[int]:
    """The positions of at most `room` stages. Each comes with its nearest ancestors, if they fit."""
    candidates = list(_candidates(look, run, by_status))
    parents = _with_ancestors(look, run, candidates)
    chosen: set[int] = set()

    for candidate in candidates:
        lineage = [each for each in _lineage(candidate.position, parents) if each not in chosen]
        chosen.update(lineage[: room - len(chosen)])
    return chosen


def _candidates(look: Look, run: Run, by_status: Mapping[StageStatus, Tally]) -> Iterator[_Link]:
    """The most telling come first. Every status gets one before any gets a second."""
    if run.failed_position is not None:
        yield from _find(look, run, _stage.position == run.failed_position, 1)

    groups = [_of_status(look, run, status, by_status[status]) for status in _SHARES if status in by_status]
    yield from (group[0] for group in groups)

    plan = _find(look, run, _stage.parent.is_(None), _SMALL_PLAN + 1)
    if len(plan) <= _SMALL_PLAN:
        yield from plan
    for group in groups:
        yield from group[1:]


def _of_status(look: Look, run: Run, status: StageStatus, tally: Tally) -> list[_Link]:
    condition = (_stage.status == status.value) & _stage.position.between(tally.first, tally.last)
    share = _SHARES[status]
    if status is StageStatus.COMPLETED:
        return _find(look, run, condition, share, _stage.position.desc())

    found = _find(look, run, condition, share)
    if status is StageStatus.READY:
        return _find(look, run, condition & _stage.handler.not_in(list(look.served)), share) + found
    return found


def _find(
    look: Look, run: Run, condition: sa.ColumnElement[bool], count: int, order: Any = _stage.position
) -> list[_Link]:
    query = sa.select(_stage.position, _stage.parent).where(present_in(run), condition)
    return [_Link(*row) for row in look.connection.execute(query.order_by(order).limit(count))]


def _with_ancestors(look: Look, run: Run, links: list[_Link]) -> dict[int, int | None]:
    """The parent of each of these stages, and of their nearest ancestors."""
    parents = dict(links)
    for _ in range(_MOST_ANCESTORS):
        if unknown := {each for each in parents.values() if each is not None and each not in parents}:
            parents.update(_find(look, run, _stage.position.in_(sorted(unknown)), len(unknown)))
    return parents


def _lineage(position: int | None, parents: Mapping[int, int | None]) -> Iterator[int]:
    while position is not None and position in parents:
        yield position
        position = parents[position]
