"""Finds the stages that a PENDING stage or a SUSPENDED workflow is waiting for."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from perdure._shared.enums import StageStatus
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.store import tables
from perdure_server.views import stage_rows
from perdure_server.views.reader import ViewReader

_NAMES_SHOWN = 3
_STATUSES = dict(StageStatus.__members__)
_column = tables.stages.c
_IS_UNSETTLED = sa.not_(_column.settled)


class AwaitedStage(NamedTuple):
    name: str
    status: StageStatus
    handler: str


class Awaited(NamedTuple):
    """The first few of the stages that one stage waits for, and how many there are in all."""

    first: list[AwaitedStage]
    total: int


def awaited_by(reader: ViewReader, run: Run, stages: Sequence[Stage]) -> dict[int, Awaited]:
    """Return what each PENDING stage and each SUSPENDED workflow is waiting for, by the waiter's position.

    A PENDING stage waits for its prerequisites, and a workflow for its steps. Each is awaited until it is settled:
    it has ended, and so have the stages that it waited for and the stages under it.
    """
    pending = [each for each in stages if each.status is StageStatus.PENDING and each.stop_reason is None]
    statuses = _unsettled_statuses(reader, run, pending)
    awaited = {stage.position: _prerequisites(stage, statuses) for stage in pending}
    awaited |= _steps(reader, run, [each.position for each in stages if each.status is StageStatus.SUSPENDED])

    shown = {position for positions in awaited.values() for position in positions[:_NAMES_SHOWN]}
    query = sa.select(_column.position, _column.name, _column.status, _column.handler)
    named = {
        position: AwaitedStage(name, _STATUSES[status], handler)
        for some in stage_rows.among(shown)
        for position, name, status, handler in reader.connection.execute(
            query.where(_column.run_id == run.id, some)
        )
    }
    return {
        waiter: Awaited([named[position] for position in positions[:_NAMES_SHOWN]], len(positions))
        for waiter, positions in awaited.items()
    }


def _unsettled_statuses(reader: ViewReader, run: Run, pending: Sequence[Stage]) -> dict[int, StageStatus]:
    wanted = {each for stage in pending for each in stage.waits_for}
    wanted.update(stage.parent for stage in pending if stage.parent is not None)
    query = sa.select(_column.position, _column.status).where(_column.run_id == run.id, _IS_UNSETTLED)
    return {
        position: _STATUSES[status]
        for some in stage_rows.among(wanted)
        for position, status in reader.connection.execute(query.where(some)).all()
    }


def _prerequisites(stage: Stage, unsettled: Mapping[int, StageStatus]) -> list[int]:
    """Return the positions of the stages that keep this stage PENDING.

    An appended stage first waits for its parent to end, unless it is a spawned stage or a step. A stage without
    `depends_on` (`in_sequence`) waits for every earlier sibling to settle, even a skipped one. A stage with
    `depends_on` is usually not blocked by a skipped stage, so skipped stages are listed for it only if nothing else
    is.
    """
    if stage.parent is not None and not stage.spawned and not unsettled[stage.parent].is_terminal:
        return [stage.parent]

    positions = [position for position in stage.waits_for if position in unsettled]
    if stage.in_sequence:
        return positions
    return [each for each in positions if unsettled[each] is not StageStatus.SKIPPED] or positions


def _steps(reader: ViewReader, run: Run, workflows: Sequence[int]) -> dict[int, list[int]]:
    steps = defaultdict(list)
    if workflows:
        query = sa.select(_column.parent, _column.position).where(
            stage_rows.present_in(run), stage_rows.children_of(*workflows), _IS_UNSETTLED
        )
        for parent, position in reader.connection.execute(query.order_by(_column.parent, _column.position)):
            steps[parent].append(position)
    return steps
