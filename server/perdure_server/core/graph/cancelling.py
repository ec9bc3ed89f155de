"""The one way in which a stage is stopped early, with all that is under it.

A cancel, a timeout, a skip, a rerun and the end of a parent all come here. A stage that is not a live
workflow ends at once. A live workflow is asked to stop, so that its code gets `CancelledError` and can
compensate; `completion.py` then ends its stage in the way that the reason calls for.
"""

from collections.abc import Iterable

from perdure._shared.enums import StageStatus
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import transitions
from perdure_server.core.kinds.workflow import is_live
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage, StopReason
from perdure_server.core.model.workflow import Restart

# When a workflow is asked to stop for several reasons, the last of them in this list decides how it ends.
_PRECEDENCE = [None, StopReason.RERUN, StopReason.CANCEL, StopReason.FAIL, StopReason.SKIP]


def cancel(run: Run, roots: Iterable[Stage], ctx: DecisionContext, *, force: bool = False) -> list[Stage]:
    """Return the stages that changed. The caller then advances the graph."""
    changed = []
    unvisited = [stage for stage in roots if not stage.settled]

    while unvisited:
        stage = unvisited.pop()
        if can_compensate(stage) and not force:
            unvisited += _request_stop(run, stage, StopReason.CANCEL, ctx)
            changed.append(stage)
            continue

        if not stage.status.is_terminal:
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
    """A workflow that waits for a rerun has compensated already or, if it is PENDING, was stalled."""
    awaits_rerun = stage.status is StageStatus.PENDING or (
        stage.workflow and stage.workflow.restart == Restart.RERUN
    )
    return is_live(stage) and not awaits_rerun


def _request_stop(run: Run, stage: Stage, reason: StopReason, ctx: DecisionContext) -> list[Stage]:
    """Return the steps that are to be cancelled."""
    was_asked = stage.stop_reason is not None
    # A rerun is to clear a failure, so a workflow that is about to fail waits for the rerun instead.
    if (stage.stop_reason, reason) == (StopReason.FAIL, StopReason.RERUN):
        stage.stop_reason = reason
    stage.stop_reason = max(stage.stop_reason, reason, key=_PRECEDENCE.index)
    ctx.touch(run, stage)
    # Its timeout must not cut the compensation short. Only a stall and a lease keep a timer of their own.
    stage.deadline = None
    if stage.status in (StageStatus.READY, StageStatus.SUSPENDED):
        stage.due_at = None

    # It is asked once, and from then on its steps are its compensation. If it is about to run again, it is
    # cancelled when it does.
    if was_asked or stage.workflow is None or stage.workflow.restart:
        return []
    stage.workflow.request_cancel(ctx.now)
    return [child for child, step in run.steps_of(stage) if not child.settled and step.is_ended_by_stop]
