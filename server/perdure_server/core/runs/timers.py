"""What happens when the timer of a stage fires."""

from perdure._shared.enums import StageStatus
from perdure_server.core.attempts import leases
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import cancelling, progress, transitions
from perdure_server.core.kinds import waits
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage, StopReason
from perdure_server.core.rerun import reruns
from perdure_server.core.workflows import endings


def wake(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Act on the stage's timer, if it has come."""
    if stage.due_at is None or stage.due_at > ctx.now:
        return

    ctx.changes.lateness.append(ctx.now - stage.due_at)
    if (
        stage.status.is_terminal
        and stage.lease
        and (at := leases.grace_ends(run, stage.lease, ctx)) > ctx.now
    ):
        stage.due_at = at
        ctx.touch(run, stage)
    elif stage.status.is_terminal:
        transitions.note_stopped(run, stage, ctx)
        progress.advance(run, [stage], ctx)
    elif stage.status is StageStatus.RUNNING:
        leases.expire(run, stage, ctx)
    elif stage.deadline is not None and stage.deadline <= ctx.now:
        _reach_deadline(run, stage, ctx)
    elif stage.workflow is not None and stage.workflow.restart:
        endings.run_again(run, stage, ctx)
    else:
        waits.begin(run, stage, ctx)
        progress.advance(run, [stage], ctx)
    reruns.finish_pending_rerun(run, ctx)


def _reach_deadline(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    if stage.status is StageStatus.SLEEPING and not stage.handler:
        progress.complete(run, stage, "null", ctx)
    elif cancelling.can_compensate(stage):
        stopped = cancelling.stop(run, stage, StopReason.FAIL, ctx, waits.timeout_error(stage))
        progress.advance(run, stopped, ctx)
    else:
        progress.fail(run, stage, waits.timeout_error(stage), ctx)
