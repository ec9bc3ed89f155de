"""Restarts a workflow with an empty history and deletes its old steps, so that it can run in bounded space."""

from perdure._shared import limits
from perdure._shared.enums import StageStatus
from perdure_server.core.changes import LogTrim
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import transitions
from perdure_server.core.kinds.workflow import WorkflowKind
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import STAGE_BYTES, Stage
from perdure_server.core.rerun import resetting
from perdure_server.core.runs import streams
from perdure_server.core.waits import taken_signals

# Old log lines are deleted each time the workflow has continued as new this many times. The lines of at least this many
# continuations are kept, and of at most twice as many.
_CONTINUATIONS_LOGGED = 10
# Deleting a payload costs about a quarter as much as writing it.
_DELETION_SHARE = 4


def apply(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Delete the workflow's history and steps, and make it READY.

    All the steps must have finished, and the caller must have stored the new input.
    """
    descendants = resetting.descendants(run, stage)
    output_sizes = {each: each.output_size + each.progress_size + each.error_size for each in descendants}
    for each in descendants:
        taken_signals.discard(run, each, ctx)
        streams.keep_all(each)
    streams.keep_all(stage)
    resetting.forget_history(run, stage, ctx)
    kind = WorkflowKind.of(stage)
    kind.is_continuing = True
    transitions.move(run, stage, StageStatus.READY, ctx)
    resetting.rebuild_below(run, stage, descendants, ctx)

    changes = ctx.changes
    for each in run.keys.forget_continuation(stage, kind.continuations):
        size = changes.dropped_stages[run.id, each.position] = each.input_size + output_sizes.get(each, 0)
        run.stage_bytes -= STAGE_BYTES + each.size
        changes.stages.pop(each, None)
        ctx.spend(size // _DELETION_SHARE)
    changes.dropped_attempts.append((run.id, stage.position, stage.attempt_count - limits.TURNS_SHOWN))

    kind.continuations += 1
    if kind.continuations % _CONTINUATIONS_LOGGED == 0:
        _trim_logs(run, stage, ctx)


def _trim_logs(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Delete the log lines from before the previous checkpoint, and set a new checkpoint."""
    kind = WorkflowKind.of(stage)
    if kind.log_checkpoint is not None:
        position, log_id = kind.log_checkpoint
        trim = LogTrim(run.id, stage.position, kind.logs_trimmed_to, position, log_id, run.lineage(stage))
        ctx.changes.trims[run.id, stage.position] = trim
        kind.logs_trimmed_to = position
    kind.log_checkpoint = (run.next_position, ctx.ids.make(ctx.now))
