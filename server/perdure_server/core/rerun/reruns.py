"""Rerun and skip: which stages each one reaches, and when it is refused."""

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
from perdure_server.core.rerun import resetting, rewinding


class Effect(NamedTuple):
    """What a rerun would do. Each list is in order of position."""

    reset: list[Stage]
    removed: list[Stage]
    # Workflows that go on from a point in their history.
    resumed: list[Stage]


def rerun(run: Run, stage_name: str, ctx: DecisionContext, *, force: bool) -> None:
    """Without `force`, the live workflows that this would discard are stopped first, and the rerun follows them."""
    if not force:
        refuse_while_rerun_is_pending(run)
    ctx.spend(len(run.stages) * VISIT_COST)
    plan = _plan(run, stage_name, force)
    downstream = resetting.downstream(run, plan.resets, after=plan.rewinds)
    run.pending_rerun = None

    if not force and (live := _outermost_live_workflows(run, downstream)):
        run.pending_rerun, run.rerun_awaits = stage_name, [stage.position for stage in live]
        _halt(run, downstream.difference(*map(run.subtree, live)), ctx)
        changed = [each for stage in live for each in cancelling.stop(run, stage, StopReason.RERUN, ctx)]
        progress.advance(run, changed, ctx)
        return

    if stage_name and isinstance(kind := run.stage_named(stage_name).kind, SignalWaitKind):
        # Rerunning a wait by name asks for another signal than the one it had.
        kind.taken = None
    resetting.reset(run, downstream, ctx)
    rewinding.apply(plan, ctx)
    _restart_stopped(run, ctx)


def finish_pending_rerun(run: Run, ctx: DecisionContext) -> None:
    """Do the rerun that has been waiting, if its workflows have now compensated."""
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
        # The run has changed so much that the rerun is refused, but the workflows that it stopped must go on.
        if any(map(_awaits_rerun, run.stages.values())):
            _restart_stopped(run, ctx)


def refuse_while_rerun_is_pending(run: Run) -> None:
    if run.pending_rerun is not None:
        raise Conflict(f"run {run.id} already has a rerun that waits for its workflows to compensate")


def _halt(run: Run, discarded: set[Stage], ctx: DecisionContext) -> None:
    """Keep the other open stages that a pending rerun will discard from doing anything meanwhile."""
    for stage in sorted(discarded, key=lambda stage: stage.position):
        if not stage.status.is_terminal:
            transitions.supersede(run, stage, AttemptOutcome.RESET, ctx)
            stage.stop_reason, stage.deadline, stage.waiting_since = StopReason.RERUN, None, None
            transitions.move(run, stage, StageStatus.PENDING, ctx)


def _outermost_live_workflows(run: Run, discarded: set[Stage]) -> list[Stage]:
    """The code of a stalled workflow cannot run, and a rerun is the way out of a stall, so it is not waited for."""
    live = {stage for stage in discarded if can_be_stopped(stage)}
    inner = {member for stage in live for member in resetting.descendants(run, stage)}
    return sorted(live - inner, key=lambda stage: stage.position)


def can_be_stopped(stage: Stage) -> bool:
    is_stalled = stage.workflow is not None and stage.workflow.stalls > 0
    if not cancelling.can_compensate(stage) or is_stalled:
        return False
    return bool(stage.children or WorkflowKind.of(stage).continuations)


def _is_compensating(run: Run, stage: Stage) -> bool:
    if cancelling.can_compensate(stage):
        return can_be_stopped(stage)
    return not run.children_have_settled(stage)


def _awaits_rerun(stage: Stage) -> bool:
    return stage.stop_reason == StopReason.RERUN and not stage.status.is_terminal and not stage.removed


def _restart_stopped(run: Run, ctx: DecisionContext) -> None:
    """Start afresh any stage that was stopped for a rerun which then left it out, and rework the run."""
    resetting.reset(run, filter(_awaits_rerun, run.stages.values()), ctx)
    run.rerun_awaits = []
    resetting.rebuild(run, ctx)


def preview_rerun(run: Run, stage_name: str, *, force: bool) -> Effect:
    """It changes nothing, and refuses what `rerun` would."""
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
    # What a cancel ended comes back with any rerun, so in a cancelled run only real failures count.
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
    """What made the run fail, and what a cancelled run needs back if it is ever to end well."""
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
