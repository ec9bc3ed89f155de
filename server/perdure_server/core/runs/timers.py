"""What happens when a stage's timer fires. A stage has one timer, `due_at`, whose meaning depends on its status."""

from typing import assert_never

from perdure._shared.enums import StageStatus
from perdure_server.core.attempts import failures, leases
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import cancelling, progress, transitions
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage, StopReason
from perdure_server.core.rerun import reruns
from perdure_server.core.workflows import completion


def wake(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Fire the stage's timer, if it is due."""
    if stage.due_at is None or stage.due_at > ctx.now:
        return

    ctx.changes.lateness.append(ctx.now - stage.due_at)
    match stage.status:
        case StageStatus.RUNNING:
            leases.expire(run, stage, ctx)
        case (
            StageStatus.COMPLETED
            | StageStatus.FAILED
            | StageStatus.SKIPPED
            | StageStatus.UPSTREAM_FAILED
            | StageStatus.CANCELLED
        ):
            _stop_waiting_for_handler(run, stage, ctx)
        case _ if stage.deadline is not None and stage.deadline <= ctx.now:
            _reach_deadline(run, stage, ctx)
        case StageStatus.RETRY_SCHEDULED if stage.workflow is not None and stage.workflow.restart:
            completion.run_again(run, stage, ctx)
        case StageStatus.RETRY_SCHEDULED | StageStatus.STALLED:
            leases.offer_again(run, stage, ctx, to_misfits=stage.status is StageStatus.STALLED)
        case StageStatus.SLEEPING:
            # Either the run's delay has passed, or it is time for the next fetch of a poll.
            progress.begin(run, stage, ctx)
            progress.advance(run, [stage], ctx)
        case (
            StageStatus.PENDING
            | StageStatus.READY
            | StageStatus.SUSPENDED
            | StageStatus.WAITING_FOR_APPROVAL
            | StageStatus.WAITING_FOR_SIGNAL
        ):
            # In these statuses the only purpose of the timer is the deadline, which has not come. So set the timer to
            # the deadline.
            stage.due_at = stage.deadline
            ctx.touch(run, stage)
        case _:
            assert_never(stage.status)
    reruns.finish_pending_rerun(run, ctx)


def _stop_waiting_for_handler(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Stop waiting for a cancelled step's handler, whose lease has expired, unless a grace period still applies."""
    if stage.lease and (grace_ends_at := leases.grace_ends_at(run, stage.lease, ctx)) > ctx.now:
        stage.due_at = grace_ends_at
        ctx.touch(run, stage)
    else:
        transitions.mark_handler_stopped(run, stage, ctx)
        progress.advance(run, [stage], ctx)


def _reach_deadline(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    failure = stage.kind.wake(stage)
    if failure is None:
        progress.complete(run, stage, "null", ctx)
    elif cancelling.can_compensate(stage):
        stopped = cancelling.stop(run, stage, StopReason.FAIL, ctx, failures.stored(failure))
        progress.advance(run, stopped, ctx)
    else:
        progress.fail(run, stage, failures.stored(failure), ctx)
