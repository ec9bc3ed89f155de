"""Skips a stage, so that the stages that depend on it can run without its result."""

from collections.abc import Iterator

from perdure._shared.enums import RunStatus, StageStatus
from perdure._shared.errors import Conflict
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import cancelling, progress, transitions
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage, StopReason
from perdure_server.core.rerun import resetting
from perdure_server.core.rerun.reruns import (
    can_be_stopped,
    failed_or_cancelled,
    refuse_while_rerun_is_pending,
)
from perdure_server.core.runs import starting


def skip(run: Run, stage_name: str, ctx: DecisionContext) -> None:
    """End a stage as SKIPPED. If it had already failed, reopen the run and reset the stages that it had blocked."""
    run.refuse_while_cancelling()
    stage = run.stage_named(stage_name)
    if stage.status is StageStatus.SKIPPED:
        return
    refuse_while_rerun_is_pending(run)
    if stage.in_workflow:
        raise Conflict(f"stage {stage.name!r} is a step of a workflow, whose code needs its result")
    if stage.status is StageStatus.COMPLETED:
        raise Conflict(f"stage {stage.name!r} has already completed")
    if run.entity_call is not None and not stage.status.is_terminal:
        raise Conflict(
            f"run {run.id} is a call of an entity, whose caller would take a skip for success; cancel it"
        )
    if run.status is RunStatus.CANCELLED:
        raise Conflict(f"run {run.id} was cancelled; rerun it before skipping a stage")

    if run.status.is_terminal:
        starting.await_turn(run, ctx)
    had_ended, run.has_skipped = stage.status.is_terminal, True
    changed = _skip_with_its_appends(run, stage, ctx)
    if had_ended:
        resetting.reset(run, _unblocked_by_skipping(run, stage), ctx)
        resetting.rebuild(run, ctx)
    else:
        progress.advance(
            run, [*changed, *(later for each in changed for later in run.at(each.dependents))], ctx
        )


def _skip_with_its_appends(run: Run, stage: Stage, ctx: DecisionContext) -> list[Stage]:
    """Skip the stage and its open or cancelled descendants, and return the stages that changed.

    A workflow that has work to undo is asked to stop, and becomes SKIPPED once its code has compensated.
    """
    changed = []
    for member in run.own_subtree(stage):
        if can_be_stopped(member):
            changed += cancelling.stop(run, member, StopReason.SKIP, ctx)
        elif member is stage or not member.status.is_terminal or member.status is StageStatus.CANCELLED:
            run.open_count += member.status.is_terminal
            transitions.end_skipped(run, member, ctx)
            changed.append(member)
            if member.workflow is not None:
                changed += cancelling.cancel(run, run.at(member.children), ctx)
    return changed


def _unblocked_by_skipping(run: Run, skipped: Stage) -> Iterator[Stage]:
    """Return the stages to reset after a failed stage is skipped.

    They are the UPSTREAM_FAILED stages downstream of the skipped stage. For each of them that no other failure still
    blocks, the stages downstream of it are reset too. So a `run_if_failed` stage that has already run will run again.
    """
    blocked = [
        each for each in resetting.downstream(run, [skipped]) if each.status is StageStatus.UPSTREAM_FAILED
    ]
    still_failed = (each for each in failed_or_cancelled(run, failed_too=True) if each.failing)
    still_blocked = resetting.downstream(run, [], after=still_failed)

    unblocked = resetting.downstream(run, [each for each in blocked if each not in still_blocked])
    return (each for each in {*blocked, *unblocked} if each.status is not StageStatus.SKIPPED)
