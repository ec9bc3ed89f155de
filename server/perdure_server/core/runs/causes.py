"""Says what a failed run failed on, so that runs which need the same fix can be found together."""

import re

from perdure._shared.enums import StageStatus
from perdure.v1.run_pb2 import Decision, Error
from perdure_server.core.attempts.failures import as_name
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage

# Stands in for the exception's type when a person has rejected an approval.
REJECTION = "(rejection)"

# A frame of a Python traceback. The place leaves out the file's folder and the line, which differ between deploys.
_FRAME = re.compile(r'^  File "(?:[^"\n]*[/\\])?([^"\n]*)", line \d+, in (.+)$', re.MULTILINE)


def note(run: Run, failed: Stage) -> None:
    """Set the fields by which the run, which `failed` has just failed, is searched.

    A rejection needs no fix, so it gives way to a real failure in another branch.
    """
    if _is_rejection(_origin(run, failed)):
        others = (
            each for each in run.stages.values() if each.status is StageStatus.FAILED and not each.in_workflow
        )
        failed = next((each for each in others if not _is_rejection(_origin(run, each))), failed)

    run.failed_handler, run.failed_code = failed.handler, _error_of(failed).code
    failed = _origin(run, failed)
    error, is_rejection = _error_of(failed), _is_rejection(failed)
    frames = _FRAME.findall(error.traceback)
    run.failed_step = failed.handler
    run.failed_type = (
        REJECTION if is_rejection else as_name(next(iter(error.exception_types), "").rpartition(".")[2])
    )
    run.failed_place = as_name(":".join(frames[-1])) if frames else ""


def forget(run: Run) -> None:
    run.failed_handler = run.failed_code = run.failed_step = run.failed_type = run.failed_place = None


def _origin(run: Run, failed: Stage) -> Stage:
    """Return the innermost stage that has the failed stage's error."""
    while (step := _step_that_failed(run, failed)) is not None:
        failed = step
    return failed


def _is_rejection(failed: Stage) -> bool:
    decision = failed.approval and failed.approval.decision
    return bool(decision) and not Decision.FromString(decision or b"").approved


def _step_that_failed(run: Run, stage: Stage) -> Stage | None:
    """Return the step whose error a workflow let through, or None if the error is the stage's own."""
    if stage.workflow is None:
        return None
    for child, step in run.steps_of(stage):
        if step.entry == stage.workflow.failed_at and child.status is StageStatus.FAILED:
            own, of_step = _error_of(stage), _error_of(child)
            return child if own.code == of_step.code and own.message.endswith(of_step.message) else None
    return None


def _error_of(stage: Stage) -> Error:
    return Error.FromString(stage.error or b"")
