"""Stops a stage early, together with its descendants.

A cancel, a timeout, a skip, a rerun and the end of a parent all use this module. Most stages end at once. A
workflow whose code has begun is only asked to stop, so that its code gets `CancelledError` and can compensate. When
the code has ended, `workflows/completion.py` ends the stage according to its `StopReason`.
"""

from collections.abc import Iterable

from perdure._shared.enums import StageStatus
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import transitions
from perdure_server.core.kinds.workflow import is_live
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage, StopReason
from perdure_server.core.model.workflow import Restart

# If a workflow is asked to stop for several reasons, the reason that is latest in this list decides how it ends.
_PRECEDENCE = [None, StopReason.RERUN, StopReason.CANCEL, StopReason.FAIL, StopReason.SKIP]


def cancel(run: Run, roots: Iterable[Stage], ctx: DecisionContext, *, force: bool = False) -> list[Stage]:
    """Cancel these stages and their descendants, and return the stages that changed.

    With `force`, workflows end at once and do not compensate. The caller then advances the graph.
    """
    changed = []
    unvisited = [stage for stage in roots if not stage.settled]

    while unvisited:
        stage = unvisited.pop()
        if can_compensate(stage) and not force:
            unvisited += _request_stop(run, stage, StopReason.CANCEL, ctx)
            changed.append(stage)
            continue

        if not stage.status.is_terminal:
            stage.kind.cancel(run, stage, ctx)
            transitions.end(run, stage, StageStatus.CANCELLED, ctx)
            changed.append(stage)
        unvisited += [child for child in run.at(stage.children) if not child.settled]
    return changed[::-1]


def stop(
    run: Run, stage: Stage, reason: StopReason, ctx: DecisionContext, error: bytes | None = None
) -> list[Stage]:
    """Ask a workflow that can compensate to stop. Return the stages that changed, as `cancel` does."""
    stage.stop_error = stage.stop_error or error
    run.note_workflow(stage)
    return [*cancel(run, _request_stop(run, stage, reason, ctx), ctx), stage]


def can_compensate(stage: Stage) -> bool:
    """Return whether the stage is an open workflow whose code must be told when the stage is stopped.

    That excludes a workflow that is waiting for a rerun. Its code has either compensated already, or was stalled,
    in which case the rerun has made the stage PENDING.
    """
    awaits_rerun = stage.status is StageStatus.PENDING or (
        stage.workflow and stage.workflow.restart == Restart.RERUN
    )
    return is_live(stage) and not awaits_rerun


def _request_stop(run: Run, stage: Stage, reason: StopReason, ctx: DecisionContext) -> list[Stage]:
    """Record why the workflow is to stop, and return the steps that the caller must cancel."""
    was_asked = stage.stop_reason is not None
    # A rerun is meant to clear failures, so a workflow that was about to fail waits for the rerun instead.
    if (stage.stop_reason, reason) == (StopReason.FAIL, StopReason.RERUN):
        stage.stop_reason = reason
    stage.stop_reason = max(stage.stop_reason, reason, key=_PRECEDENCE.index)
    ctx.touch(run, stage)
    # Clear the workflow's timeout, which must not cut its compensation short. A READY or SUSPENDED stage has a timer
    # only for that timeout, so the timer is cleared too.
    stage.deadline = None
    if stage.status in (StageStatus.READY, StageStatus.SUSPENDED):
        stage.due_at = None

    # Only the first request to stop cancels steps, because any steps that were added since are compensation. A workflow
    # that is continuing as new, or is about to restart, is cancelled once it has restarted.
    if was_asked or stage.workflow is None or stage.workflow.restart:
        return []
    stage.workflow.request_cancel(ctx.now)
    unsettled = [child for child in run.at(stage.children) if not child.settled]
    for child in unsettled:
        if child.kind.outlasts_stop:
            child.kind.withdraw(run, child, ctx)
    return [child for child in unsettled if child.is_ended_by_stop]
