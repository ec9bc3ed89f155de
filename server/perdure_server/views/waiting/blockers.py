"""Finds the few stages of a run that a person could do something about, however many stages the run has."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from perdure._shared.enums import RunStatus, StageStatus
from perdure.v1.outline_service_pb2 import ACTION_KIND_FORCE_CANCEL, SuggestedAction
from perdure_server.core.model.route import Route, parse
from perdure_server.core.model.run import Run
from perdure_server.store import tables
from perdure_server.views import stage_rows
from perdure_server.views.reader import ViewReader
from perdure_server.views.stage_rows import StatusCount
from perdure_server.views.waiting import actions, failure_causes, policy_holds, urgency
from perdure_server.views.waiting.urgency import Condition, Obstacle

_MOST_OF_A_STATUS = 2
_MOST_UNSERVED_ROUTES = 20
_MOST_QUEUES_CHECKED = 20
_column = tables.stages.c

Counts = Mapping[StageStatus, StatusCount]


class Blocker(NamedTuple):
    position: int
    actions: list[SuggestedAction]


class Blockers(NamedTuple):
    run_actions: list[SuggestedAction]
    # The most urgent stage comes first.
    stages: list[Blocker]
    # The first few routes that the run needs and that no worker serves.
    unserved: Sequence[Route]

    @property
    def all_actions(self) -> list[SuggestedAction]:
        """A forced cancel comes last, since any other action still lets the run compensate."""
        found = [*self.run_actions, *(action for stage in self.stages for action in stage.actions)]
        return sorted(found, key=lambda action: action.kind == ACTION_KIND_FORCE_CANCEL)


def find(reader: ViewReader, run: Run, counts: Counts) -> Blockers:
    """Return the stages that block the run or made it fail, and the actions that would move the run on."""
    conditions = {
        position: condition
        for condition in urgency.NEEDS_ATTENTION
        for position in _positions_in(reader, run, condition, counts)
    }
    cancelled = actions.cancelled_workflow(reader, run) if run.status is RunStatus.CANCELLED else None
    if cancelled is not None:
        conditions = {cancelled.position: StageStatus.CANCELLED, **conditions}
    actions_at = {
        stage.position: list(actions.for_stage(reader, run, stage, conditions[stage.position]))
        for batch in stage_rows.at_positions(reader, run, conditions)
        for stage in batch
    }
    has_unfinished = StageStatus.CANCELLED in counts or StageStatus.FAILED in counts
    unserved = _unserved_routes(reader, run, counts)
    return Blockers(
        list(actions.for_run(reader, run, unserved, can_go_on=cancelled is None and has_unfinished)),
        [Blocker(position, actions_at[position]) for position in conditions],
        unserved,
    )


def _positions_in(reader: ViewReader, run: Run, condition: Condition, counts: Counts) -> Sequence[int]:
    """Return the positions of the first few stages that are in this condition, to be shown as blockers."""
    if condition is Obstacle.UNSERVED:
        # These stages are not listed one by one, since the run's "start a worker" action covers them all.
        return []
    if condition is Obstacle.HELD:
        return _first_held(reader, run, counts)
    if condition is StageStatus.FAILED:
        return _cause_of_failure(reader, run)
    if condition not in counts:
        return []
    return stage_rows.positions(reader, run, _MOST_OF_A_STATUS, counts[condition].matches)


def _unserved_routes(reader: ViewReader, run: Run, counts: Counts) -> Sequence[Route]:
    """Return the first few routes that READY stages need and that no worker serves."""
    if StageStatus.READY not in counts:
        return []
    query = sa.select(_column.route).where(
        _is_leasable(run, counts), _column.route.not_in(list(reader.served))
    )
    found = reader.connection.scalars(query.distinct().order_by(_column.route).limit(_MOST_UNSERVED_ROUTES))
    return list(map(parse, found))


def _first_held(reader: ViewReader, run: Run, counts: Counts) -> Sequence[int]:
    """Return the position of the first stage that a policy holds back, or nothing if there is no such stage."""
    if StageStatus.READY not in counts or not reader.limiting_policies:
        return []
    first = sa.func.min(_column.position)
    query = sa.select(first).where(_is_leasable(run, counts))
    query = query.group_by(_column.limiter, _column.route).order_by(first).limit(_MOST_QUEUES_CHECKED)
    for batch in stage_rows.at_positions(reader, run, reader.connection.scalars(query).all()):
        for stage in batch:
            if policy_holds.holder(reader, run, stage):
                return [stage.position]
    return []


def _is_leasable(run: Run, counts: Counts) -> sa.ColumnElement[bool]:
    """Match the run's READY stages. A paused run has no match, since its stages wait for the resume."""
    return stage_rows.present_in(run) & counts[StageStatus.READY].matches & _column.ready_at.is_not(None)


def _cause_of_failure(reader: ViewReader, run: Run) -> Sequence[int]:
    """Return the position of the stage that fails the run and, if that is a workflow, of the step that failed it."""
    if run.failed_position is None:
        return []
    step = failure_causes.innermost_step(reader, run, run.failed_position)
    return [run.failed_position] if step is None else [run.failed_position, step]
