"""The few stages of a run that a person could do something about."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from perdure._shared.enums import RunStatus, StageStatus
from perdure.v1 import run_pb2
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.store import tables
from perdure_server.views import stage_rows
from perdure_server.views.masking.masker import Masker
from perdure_server.views.reader import ViewReader
from perdure_server.views.runs import stage_views

_MOST_OF_A_STATUS = 2
_HOLDING_UP = ["STALLED", "WAITING_FOR_APPROVAL", "RETRY_SCHEDULED", "WAITING_FOR_SIGNAL"]
_column = tables.stages.c


class Lead(NamedTuple):
    stage: run_pb2.StageView
    # Skipping a workflow is allowed, but is seldom what is wanted: none of its remaining code would run.
    is_worth_skipping: bool


def leads(reader: ViewReader, run: Run, statuses: Collection[StageStatus], masker: Masker) -> list[Lead]:
    """Those that hold the run up, and then the one that it fails by."""
    positions = [
        position
        for status in _HOLDING_UP
        if status in statuses
        for position in stage_rows.positions(reader, run, _MOST_OF_A_STATUS, _column.status == status)
    ]
    if run.failed_position is not None:
        failed = stage_rows.at_position(reader, run, run.failed_position)
        positions += [
            failed.position,
            *(_last_failed_step(reader, run, failed) if failed.is_workflow else []),
        ]

    may_skip = run.status not in (RunStatus.CANCELLING, RunStatus.CANCELLED)
    worth_skipping = {
        stage.position: may_skip and not stage.in_workflow and not stage.is_workflow
        for found in stage_rows.at_positions(reader, run, positions)
        for stage in found
    }
    return [
        Lead(view, worth_skipping[view.position])
        for view in stage_views.without_payloads(reader, run, positions, masker)
    ]


def _last_failed_step(reader: ViewReader, run: Run, workflow: Stage) -> Sequence[int]:
    query = sa.select(_column.position).where(
        stage_rows.present_in(run), stage_rows.children_of(workflow.position), _column.status == "FAILED"
    )
    return reader.connection.scalars(query.order_by(_column.position.desc()).limit(1)).all()
