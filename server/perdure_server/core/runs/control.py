"""An operator's actions on a whole run: cancel, pause, resume, append and delete."""

from collections.abc import Sequence

from perdure._shared.enums import RunStatus, StageStatus
from perdure._shared.errors import Conflict
from perdure.v1 import pipeline_pb2
from perdure_server.core.attempts import concurrency_slots
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import cancelling, planning, progress, transitions
from perdure_server.core.model.run import Run
from perdure_server.core.rerun import reruns


def cancel(run: Run, ctx: DecisionContext, *, force: bool = False) -> None:
    """Cancel the run. It stays CANCELLING while workflows compensate, which `force` does not let them do."""
    if run.status is RunStatus.CANCELLED:
        return
    run.require_open("it cannot be cancelled")

    _set_paused(run, False, ctx)
    run.status = RunStatus.CANCELLING
    ctx.touch(run)
    changed = cancelling.cancel(run, run.at(run.top_level), ctx, force=force)
    # The cancel ends a pending rerun, unless it has spared clean-up that is stopped for that rerun and must restart.
    if run.pending_rerun is not None and not reruns.has_stopped_protected_step(run):
        run.pending_rerun = None
    progress.advance(run, changed, ctx)
    reruns.finish_pending_rerun(run, ctx)


def pause(run: Run, ctx: DecisionContext) -> None:
    run.require_open("it cannot be paused")
    run.refuse_while_cancelling()
    _set_paused(run, True, ctx)


def resume(run: Run, ctx: DecisionContext) -> None:
    """End a pause. This is allowed even if the run ended while it was paused."""
    if not run.paused:
        run.require_open("it cannot be resumed")
    _set_paused(run, False, ctx)


def extend(run: Run, specs: Sequence[pipeline_pb2.Stage], ctx: DecisionContext) -> None:
    """Append stages at the top level of an open run."""
    run.require_open("nothing can be appended to it")
    run.refuse_while_cancelling()
    if run.entity_call is not None:
        raise Conflict(f"run {run.id} is a call of an entity, so nothing can be appended to it")
    progress.advance(run, progress.add(run, planning.plan(run, specs), None, ctx), ctx)


def delete(run: Run, ctx: DecisionContext) -> None:
    if not run.status.is_terminal:
        raise Conflict(f"run {run.id} is still {run.status}; cancel it before deleting it")
    if concurrency_slots.has_any(run, ctx):
        raise Conflict(
            f"a handler of run {run.id} has yet to stop, and holds a place under a concurrency policy"
        )
    ctx.changes.deleted_runs[run.id] = run


def _set_paused(run: Run, paused: bool, ctx: DecisionContext) -> None:
    if run.paused == paused:
        return

    run.paused = paused
    if not run.status.is_terminal:
        run.status = RunStatus.PAUSED if paused else RunStatus.RUNNING
    ctx.touch(run)

    # Moving a stage to READY again takes it out of the queue in a paused run, and puts it back in a resumed run.
    for stage in run.stages.values():
        if stage.status is StageStatus.READY:
            transitions.move(run, stage, StageStatus.READY, ctx)
