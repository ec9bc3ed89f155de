"""Finds the runs that a dashboard page links to: those that wait behind a run, and those that its steps ask."""

from collections.abc import Collection
from typing import NamedTuple

from perdure._shared.enums import StageStatus
from perdure_server.core.kinds.run_request import RunRequestKind
from perdure_server.core.model.admission import limiter_of
from perdure_server.core.model.run import Run
from perdure_server.store import tables
from perdure_server.store.queries import coordination
from perdure_server.views import stage_rows
from perdure_server.views.reader import ViewReader
from perdure_server.views.runs.stage_page import StageAddress
from perdure_server.views.waiting import actions
from perdure_server.views.waiting.blockers import Counts

_BEHIND_SHOWN = 5
_AWAITED_SHOWN = 3
_column = tables.stages.c


class PlaceInQueue(NamedTuple):
    """Where a run stands in the queues of its key and of its policies."""

    # The ids of the first runs that wait behind it for its key, in the order in which they will begin.
    behind: list[str]
    has_more_behind: bool
    # How many runs wait for the key in all, whether behind this run or ahead of it.
    waiting_for_key: int
    is_held_by_policy: bool


class StageRelations(NamedTuple):
    # The id of the run that the step awaits or awaited.
    asked: str | None
    # False if the stage's run is a call of an entity that has completed, or that a later call has overtaken.
    may_rerun: bool


def place_in_queue(reader: ViewReader, run: Run) -> PlaceInQueue:
    is_held = not run.status.is_terminal and limiter_of(run.queue or "") is not None
    if run.key_queue is not None and not run.status.is_terminal:
        key = (run.app, run.key_queue)
        for queue in coordination.queues(reader.connection, [key]):
            if queue.holder == run.id or run.queue == queue.name:
                ticket = 0 if queue.holder == run.id else run.ticket or 0
                found = coordination.waiting_after(reader.connection, key, ticket, _BEHIND_SHOWN + 1)
                ids = [run_id for _, run_id in found]
                return PlaceInQueue(ids[:_BEHIND_SHOWN], len(ids) > _BEHIND_SHOWN, queue.waiting, is_held)
    return PlaceInQueue([], False, 0, is_held)


def asked_by(reader: ViewReader, run: Run, positions: Collection[int]) -> dict[int, str]:
    """Return the id of the run that each of these steps awaits or awaited, by position. Other stages are left out."""
    return {
        stage.position: stage.kind.target_id
        for batch in stage_rows.at_positions(reader, run, positions)
        for stage in batch
        if isinstance(stage.kind, RunRequestKind) and stage.kind.target_id
    }


def first_awaited(reader: ViewReader, run: Run, counts: Counts) -> list[str]:
    """Return the ids of the first few runs that this run's steps are waiting for."""
    if StageStatus.SUSPENDED not in counts:
        return []
    is_request = counts[StageStatus.SUSPENDED].matches & (_column.handler == "")
    positions = stage_rows.positions(reader, run, _AWAITED_SHOWN, is_request)
    return list(dict.fromkeys(asked_by(reader, run, positions).values()))


def of_stage(reader: ViewReader, address: StageAddress) -> StageRelations:
    run = reader.run(address.run_id)
    asked = asked_by(reader, run, [address.position]).get(address.position)
    return StageRelations(asked, may_rerun=actions.rerun_refusal(reader, run) is None)
