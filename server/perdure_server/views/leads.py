"""The few stages of a run that a person could do something about."""

from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sa

from perdure._enums import RunStatus, StageStatus
from perdure.v1 import run_pb2
from perdure_server.core.model import Run, Stage
from perdure_server.store import rows, tables
from perdure_server.views import stages
from perdure_server.views.common import Look
from perdure_server.views.masking import Masker

_MOST_OF_A_STATUS = 2
_HOLDING_UP = ["STALLED", "WAITING_FOR_APPROVAL", "RETRY_SCHEDULED", "WAITING_FOR_SIGNAL"]
_column = tables.stages.c


class Lead(NamedTuple):
    stage: run_pb2.StageView
    # Skipping a workflow is allowed, but is seldom what is wanted: none of its remaining code would run.
    is_worth_skipping: bool


def leads(look: Look, run: Run, statuses: Collection[StageStatus], masker: Masker) -> list[Lead]:
    """Those that hold the run up, and then the one that it fails by."""
    found = [
        stage
        for status in _HOLDING_UP
        if status in statuses
        for stage in stages.read(look, run, _MOST_OF_A_STATUS, _column.status == status)
    ]
    if run.failed_position is not None:
        failed = stages.at_position(look, run, run.failed_position)
        found += [failed, *(_last_failed_step(look, run, failed) if failed.is_workflow else [])]

    may_skip = run.status not in (RunStatus.CANCELLING, RunStatus.CANCELLED)
    return [
        Lead(view, may_skip and not stage.in_workflow and not stage.is_workflow)
        for stage, view in zip(found, stages.briefly(look, run, found, masker), strict=True)
    ]


def _last_failed_step(look: Look, run: Run, workflow: Stage) -> list[Stage]:
    query = sa.select(tables.stages).where(
        stages.present_in(run), _column.parent == workflow.position, _column.status == "FAILED"
    )
    return [
        rows.to_stage(row)
        for row in look.connection.execute(query.order_by(_column.position.desc()).limit(1))
    ]
