"""Finds the step whose error ended a workflow."""

from perdure._shared.enums import StageStatus
from perdure.v1 import run_pb2
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.store import tables
from perdure_server.views import stage_rows
from perdure_server.views.reader import ViewReader

_STEPS_CHECKED = 20
_LEVELS_CHECKED = 10
# A stage's row may have only the start of a long message.
_COMPARED_LENGTH = 50
_HAS_FAILED = tables.stages.c.status == StageStatus.FAILED.value


def innermost_step(reader: ViewReader, run: Run, position: int) -> int | None:
    """Follow a failed stage's error down through child workflows, and return the position of the step that raised it.

    The result is None if the error is the stage's own.
    """
    found = None
    for _ in range(_LEVELS_CHECKED):
        step = _uncaught_step(reader, run, stage_rows.at_position(reader, run, position))
        if step is None:
            break
        found = position = step
    return found


def _uncaught_step(reader: ViewReader, run: Run, workflow: Stage) -> int | None:
    """Return the position of the step whose error the failed workflow has, or None if the error is its code's own.

    Only the first few and the last few of its failed steps are checked.
    """
    if workflow.workflow is None or workflow.error is None:
        return None
    error, failed_at = run_pb2.Error.FromString(workflow.error), workflow.workflow.failed_at
    positions = {
        *stage_rows.positions(
            reader, run, _STEPS_CHECKED, stage_rows.children_of(workflow.position), _HAS_FAILED
        ),
        *stage_rows.last_children(reader, run, workflow.position, _STEPS_CHECKED, _HAS_FAILED),
    }
    alike = [
        (stage.step is not None and stage.step.entry == failed_at, stage.position)
        for batch in stage_rows.at_positions(reader, run, positions)
        for stage in batch
        if _is_passed_on(run_pb2.Error.FromString(stage.error or b""), error)
    ]
    return max(alike)[1] if alike else None


def _is_passed_on(of_step: run_pb2.Error, of_workflow: run_pb2.Error) -> bool:
    return of_step.code == of_workflow.code and of_step.message[:_COMPARED_LENGTH] in of_workflow.message
