"""How a stage begins, and how it waits with no lease: for a time, a person or a signal."""

from perdure._shared import limits, truncation
from perdure._shared.enums import ErrorCode, StageStatus
from perdure.v1 import pipeline_pb2
from perdure.v1.worker_service_pb2 import Failure
from perdure_server.core.attempts import failures
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import specs, transitions
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.waits import signals


def begin(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Its turn has come. It may end at once, so the caller then advances the graph."""
    stage.began_at = stage.began_at or ctx.now
    if run.starts_at > max(ctx.now, run.created_at):
        transitions.move(run, stage, StageStatus.SLEEPING, ctx, due_at=run.starts_at)
        return
    if stage.handler:
        transitions.move(run, stage, StageStatus.READY, ctx)
        return

    definition = specs.read(stage.spec).message()
    if definition.HasField("approval"):
        await_approval(run, stage, definition.approval, ctx)
    elif stage.signal is None:
        stage.deadline = ctx.now + definition.sleep_seconds
        transitions.move(run, stage, StageStatus.SLEEPING, ctx)
    elif stage.signal in run.unread:
        signals.take(run, stage, ctx)
    else:
        stage.deadline = _deadline(definition.wait_for_signal, ctx)
        stage.waiting_since = ctx.now
        transitions.move(run, stage, StageStatus.WAITING_FOR_SIGNAL, ctx)
        run.note_wait(stage)


def await_approval(run: Run, stage: Stage, approval: pipeline_pb2.Approval, ctx: DecisionContext) -> None:
    stage.approval_message = truncation.cut(approval.message, limits.COMMENT_BYTES).encode()
    stage.deadline, stage.waiting_since = _deadline(approval, ctx), ctx.now
    transitions.move(run, stage, StageStatus.WAITING_FOR_APPROVAL, ctx)


def timeout_error(stage: Stage) -> bytes:
    """For a stage whose deadline has come."""
    if stage.status is StageStatus.WAITING_FOR_APPROVAL:
        # The details tell this from the timeout of the attempt that asked for the approval.
        message, details = "nobody decided before the approval's timeout", '{"waited_for": "approval"}'
        return failures.stored(Failure(code=ErrorCode.TIMEOUT, message=message, details_json=details))
    if stage.status is StageStatus.WAITING_FOR_SIGNAL:
        message = f"signal {stage.signal!r} did not come before the timeout"
    elif stage.is_workflow:
        message = "the workflow did not finish within its timeout"
    else:
        message = f"the poll's condition was not met before its timeout, in {stage.poll_count} fetches"
    return failures.stored(Failure(code=ErrorCode.TIMEOUT, message=message))


def _deadline(wait: pipeline_pb2.Approval | pipeline_pb2.SignalWait, ctx: DecisionContext) -> float | None:
    return ctx.now + wait.timeout_seconds if wait.HasField("timeout_seconds") else None
