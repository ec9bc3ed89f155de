"""Reruns: which stages a rerun affects, when it is refused, and when it must wait for workflows to compensate."""

from collections.abc import Iterator
from typing import NamedTuple

from perdure._shared.enums import AttemptOutcome, RunStatus, StageStatus
from perdure._shared.errors import Conflict, NotFound
from perdure_server.core.costs import VISIT_COST
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import cancelling, progress, transitions
from perdure_server.core.kinds.signal_wait import SignalWaitKind
from perdure_server.core.kinds.workflow import WorkflowKind
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage, StopReason
from perdure_server.core.model.workflow import CancelState
from perdure_server.core.rerun import resetting, rewinding
from perdure_server.core.runs import starting


class Effect(NamedTuple):
    """What a rerun would do. Each list is in order of position."""

    reset: list[Stage]
    removed: list[Stage]
    # The workflows that resume from a point in their history.
    resumed: list[Stage]


def rerun(run: Run, stage_name: str, ctx: DecisionContext, *, force: bool) -> None:
    """Rerun the named stage, or whatever failed if the name is empty, along with everything downstream.

    Without `force`, running workflows that the rerun would discard are first stopped, so that they can compensate.
    The rerun is then pending, and `finish_pending_rerun` completes it.
    """
    if not force:
        refuse_while_rerun_is_pending(run)
    ctx.spend(len(run.stages) * VISIT_COST)
    plan = _plan(run, stage_name, force)
    downstream = resetting.downstream(run, plan.resets, after=plan.rewinds)
    run.pending_rerun = None
    if run.status.is_terminal:
        starting.await_turn(run, ctx)

    if not force and (live := _outermost_live_workflows(run, downstream)):
        run.pending_rerun, run.rerun_awaits = stage_name, [stage.position for stage in live]
        _halt(run, downstream.difference(*map(run.subtree, live)), ctx)
        changed = [each for stage in live for each in cancelling.stop(run, stage, StopReason.RERUN, ctx)]
        progress.advance(run, changed, ctx)
        return

    if stage_name and isinstance(kind := run.stage_named(stage_name).kind, SignalWaitKind):
        # Forget the signal that the named wait had taken, so that the reset does not make it unread again. The wait
        # then needs a new signal.
        kind.taken = None
    if stage_name:
        named = resetting.downstream(run, [run.stage_named(stage_name)])
        resetting.drop_preserved(run, sorted(named, key=lambda stage: stage.position), ctx)
    resetting.reset(run, downstream, ctx)
    rewinding.apply(plan, ctx)
    _restart_stopped(run, ctx)
    if unwanted := [step for step in plan.reopened if _must_stop_with_its_workflow(run, step)]:
        unwanted.sort(key=lambda step: step.position)
        progress.advance(run, cancelling.cancel(run, unwanted, ctx), ctx)


def finish_pending_rerun(run: Run, ctx: DecisionContext) -> None:
    """Carry out the run's pending rerun, if it has one and its workflows have finished compensating."""
    if run.pending_rerun is None:
        return
    while run.rerun_awaits:
        stage = run.stages.get(run.rerun_awaits[-1])
        if stage is not None and _is_compensating(run, stage):
            return
        run.rerun_awaits.pop()

    stage_name, run.pending_rerun = run.pending_rerun, None
    ctx.touch(run)
    try:
        rerun(run, stage_name, ctx, force=False)
    except (Conflict, NotFound):
        # The run has changed so much that the rerun is now refused. The stages that were stopped for it must still
        # restart.
        if any(map(_awaits_rerun, run.stages.values())):
            _restart_stopped(run, ctx)
        else:
            progress.advance(run, [], ctx)


def has_stopped_protected_step(run: Run) -> bool:
    """Return whether a stage that is stopped for a rerun is, or is inside, a clean-up step or a shielded step."""
    return any(
        each.step is not None and each.step.is_protected
        for stage in filter(_awaits_rerun, run.stages.values())
        for each in (stage, *run.ancestors(stage))
    )


def refuse_while_rerun_is_pending(run: Run) -> None:
    if run.pending_rerun is not None:
        raise Conflict(f"run {run.id} already has a rerun that waits for its workflows to compensate")


def _halt(run: Run, discarded: set[Stage], ctx: DecisionContext) -> None:
    """Make the open stages that a pending rerun will discard PENDING, so that they do nothing in the meantime."""
    for stage in sorted(discarded, key=lambda stage: stage.position):
        if not stage.status.is_terminal:
            transitions.supersede(run, stage, AttemptOutcome.RESET, ctx)
            stage.stop_reason, stage.deadline, stage.waiting_since = StopReason.RERUN, None, None
            transitions.move(run, stage, StageStatus.PENDING, ctx)


def _outermost_live_workflows(run: Run, discarded: set[Stage]) -> list[Stage]:
    """Return the discarded workflows that must compensate, except those that are inside another of them."""
    live = {stage for stage in discarded if can_be_stopped(stage)}
    inner = {member for stage in live for member in resetting.descendants(run, stage)}
    return sorted(live - inner, key=lambda stage: stage.position)


def can_be_stopped(stage: Stage) -> bool:
    """Return whether a rerun or a skip must let this stage's code compensate first.

    A workflow that has asked for no steps has nothing to undo. Nor does a rerun or a skip wait for a stalled workflow,
    whose code cannot run: they are the way out of a stall.
    """
    is_stalled = stage.workflow is not None and stage.workflow.stalls > 0
    if not cancelling.can_compensate(stage) or is_stalled:
        return False
    return bool(stage.children or stage.may_have_local_step or WorkflowKind.of(stage).continuations)


def _is_compensating(run: Run, stage: Stage) -> bool:
    """Return whether a pending rerun must still wait for this workflow's code or its steps."""
    if cancelling.can_compensate(stage):
        return can_be_stopped(stage)
    return not run.children_have_settled(stage)


def _awaits_rerun(stage: Stage) -> bool:
    return stage.stop_reason == StopReason.RERUN and not stage.status.is_terminal and not stage.removed


def _must_stop_with_its_workflow(run: Run, step: Stage) -> bool:
    """Return whether the step's workflow has been asked to stop, and cannot be cancelled until this step has stopped.

    A rerun does not take that request back unless it rewinds the workflow. So a step that it reopens must stop again.
    """
    owner = None if step.removed else run.parent_of(step)
    workflow = owner.workflow if owner else None
    return workflow is not None and workflow.cancel_state is CancelState.REQUESTED and step.is_ended_by_stop


def _restart_stopped(run: Run, ctx: DecisionContext) -> None:
    """Reset the stages that are still stopped for a rerun, and rebuild the run's graph."""
    resetting.reset(run, filter(_awaits_rerun, run.stages.values()), ctx)
    run.rerun_awaits = []
    resetting.rebuild(run, ctx)


def preview_rerun(run: Run, stage_name: str, *, force: bool) -> Effect:
    """Return what `rerun` would do, without changing anything. Raise if its plan would be refused."""
    plan = _plan(run, stage_name, force)
    downstream = resetting.downstream(run, plan.resets, after=plan.rewinds)

    removed = {stage for stage in downstream if run.parent_of(stage) in downstream}
    removed.update(member for root in plan.removals for member in run.subtree(root))
    groups = (downstream - removed, removed, plan.rewinds.keys() - downstream - removed)
    return Effect(*(sorted(group, key=lambda stage: stage.position) for group in groups))


def _plan(run: Run, stage_name: str, force: bool) -> rewinding.Plan:
    run.refuse_while_cancelling()
    named = run.stage_named(stage_name) if stage_name else None
    if named is not None:
        _refuse_if_cut_off(run, named)

    plan = rewinding.Plan(run, force)
    if named is not None:
        plan.name(named)
    for stage in failed_or_cancelled(run, failed_too=named is None):
        if stage is not named and stage not in plan.rewinds:
            plan.retry(stage)
    if not plan.resets and not plan.rewinds:
        raise Conflict(f"nothing has failed in run {run.id}; name the stage to rerun")
    return plan


def _refuse_if_cut_off(run: Run, stage: Stage) -> None:
    """Raise `Conflict` if the stage could not run even after a reset, because of a dependency or an ancestor."""
    # Any rerun of a cancelled run also resets the cancelled stages. So in such a run, a cancelled dependency does not
    # block this stage, and only a failed one does.
    only_cancelled = run.status is RunStatus.CANCELLED and stage.status is not StageStatus.UPSTREAM_FAILED
    if stage.follows_failure and not stage.run_if_failed and not only_cancelled:
        raise Conflict(f"stage {stage.name!r} depends on a stage that failed; rerun or skip that one")

    appender = run.parent_of(stage)
    while appender is not None:
        if appender.status is StageStatus.SKIPPED or (
            appender.status is StageStatus.FAILED and not appender.workflow
        ):
            raise Conflict(
                f"stage {stage.name!r} comes from {appender.name!r}, which is {appender.status}; rerun that one"
            )
        appender = run.parent_of(appender)


def failed_or_cancelled(run: Run, *, failed_too: bool) -> Iterator[Stage]:
    """Yield the cancelled stages of a cancelled run and, with `failed_too`, the failed stages of any run.

    The descendants of those stages, and the steps of workflows, are left out.
    """
    unvisited = list(run.at(run.top_level))
    while unvisited:
        stage = unvisited.pop()
        if stage.status is StageStatus.FAILED:
            if failed_too:
                yield stage
        elif stage.status is StageStatus.CANCELLED:
            if run.status is RunStatus.CANCELLED:
                yield stage
        elif stage.workflow is None:
            unvisited += run.at(stage.children)
