"""Takes a run's graph backwards, for a rerun, a skip, or a workflow that starts again.

Everywhere else failure and settling only spread, so this ends by working both out again from the statuses.
"""

from collections.abc import Iterable, Sequence

from perdure._shared.enums import AttemptOutcome, RunStatus, StageStatus
from perdure_server.core.costs import VISIT_COST
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import progress, transitions
from perdure_server.core.kinds.signal_wait import SignalWaitKind, taken_by
from perdure_server.core.kinds.workflow import WorkflowKind
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage


def descendants(run: Run, workflow: Stage) -> list[Stage]:
    return list(run.subtree(workflow))[1:]


def downstream(
    run: Run, roots: Iterable[Stage], after: Iterable[Stage] = (), within: Stage | None = None
) -> set[Stage]:
    """The roots, what they appended, and all that waits for any of that or for `after`, however indirectly.

    With `within`, an open workflow that the roots are under, what waits for that workflow is left out.
    """
    found: set[Stage] = set()
    awaited = {within}
    unvisited = list(roots)

    def follow(stage: Stage | None) -> None:
        # Rerunning a child does not rerun its parent, but it does reset the parent's dependents.
        while stage is not None and stage not in awaited:
            awaited.add(stage)
            # A step waits for another only so as not to overtake it, and does not follow from it.
            unvisited.extend(later for later in run.at(stage.dependents) if later.step is None)
            stage = run.parent_of(stage)

    for stage in after:
        follow(stage)
    while unvisited:
        stage = unvisited.pop()
        if stage not in found:
            found.add(stage)
            unvisited += run.at(stage.children)
            follow(stage)
    return found


def forget_history(run: Run, workflow: Stage, ctx: DecisionContext) -> None:
    """Remove an open workflow's steps and history, so that its code starts afresh. The caller then reworks it."""
    remove(run, run.at(workflow.children), ctx)
    workflow.workflow = None


def remove(
    run: Run, roots: Iterable[Stage], ctx: DecisionContext, preserved: frozenset[Stage] = frozenset()
) -> None:
    """Take stages out of the run, with all that is under them, and give back the signals that they took.

    The effects of the `standing` stages are not to happen again. The stage that replaces one of those gets
    the same idempotency key and, if it is a single step with the same input, the same output without running.
    """
    for member in [member for root in roots for member in run.subtree(root)]:
        completed = member.status is StageStatus.COMPLETED
        is_single = (
            member.step is not None
            and not member.children
            and not isinstance(member.kind, WorkflowKind | SignalWaitKind)
        )
        outcome = (member.output_size, member.approval)

        _clear(run, member, ctx)
        member.removed = True
        if member in preserved:
            member.completions -= completed
            member.resets -= 1
            if completed and is_single:
                member.output_size, member.approval = outcome


def reset(run: Run, to_reset: Iterable[Stage], ctx: DecisionContext) -> None:
    """Make stages PENDING again, and remove what they appended. The caller then reworks the run."""
    for stage in sorted(to_reset, key=lambda stage: stage.position):
        if not stage.removed:
            remove(run, run.at(stage.children), ctx)
            _clear(run, stage, ctx)


def rebuild(run: Run, ctx: DecisionContext) -> None:
    """Reopen the run, and derive its graph anew."""
    ctx.spend(len(run.stages) * VISIT_COST)
    _bypass_removed(run, list(run.stages.values()), ctx)
    run.reindex()
    if run.status.is_terminal:
        run.status, run.ended_at = RunStatus.PAUSED if run.paused else RunStatus.RUNNING, None
        run.failed_handler = run.failed_code = None

    all_stages = list(run.stages.values())
    failed = [stage for stage in all_stages if stage.status is StageStatus.FAILED and not stage.in_workflow]
    run.failed_position = min(failed, key=lambda stage: stage.ended_at or 0).position if failed else None
    run.stage_count = len(all_stages)
    run.open_count = sum(not stage.status.is_terminal for stage in all_stages)
    _recompute(run, all_stages, ctx)


def rebuild_below(run: Run, workflow: Stage, former: Sequence[Stage], ctx: DecisionContext) -> None:
    """Like `rework`, after changes to an open workflow whose stages had all ended. `former` are those stages."""
    # Usually no edge leads out of it, and then the rest of the run need not be looked at.
    inside = {stage.position for stage in former}
    if not all(inside.issuperset([*stage.dependents, *stage.waits_for]) for stage in former):
        rebuild(run, ctx)
        return

    _bypass_removed(run, former, ctx)
    run.reindex_below(workflow, former)
    kept = [stage for stage in former if not stage.removed]
    run.stage_count -= len(former) - len(kept)
    run.open_count += sum(not stage.status.is_terminal for stage in kept)
    _recompute(run, [*kept, workflow], ctx, failure_stays=workflow)


def _recompute(
    run: Run, to_derive: list[Stage], ctx: DecisionContext, failure_stays: Stage | None = None
) -> None:
    """Only the stages that come out different are written."""
    run.graph_version += 1
    ctx.touch(run)
    unchanged = {stage: _derived_state(stage) for stage in to_derive if stage not in ctx.changes.stages}
    for stage in to_derive:
        if stage is not failure_stays:
            stage.settled = stage.failing = stage.follows_failure = False
    progress.advance(run, to_derive, ctx)

    for stage, before in unchanged.items():
        if _derived_state(stage) == before:
            ctx.changes.stages.pop(stage, None)
        else:
            ctx.touch(run, stage)


def _derived_state(stage: Stage) -> tuple[object, ...]:
    return (
        stage.status,
        stage.settled,
        stage.failing,
        stage.follows_failure,
        stage.due_at,
        stage.queued_at,
        taken_by(stage),
        stage.step and (stage.step.entry_state, stage.step.entry, stage.step.arrival),
        stage.workflow and stage.workflow.entry_count,
    )


def _clear(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    transitions.supersede(run, stage, AttemptOutcome.RESET, ctx)
    stage.kind.reset(run, stage, ctx)

    stage.deadline = stage.began_at = stage.ended_at = stage.waiting_since = None
    stage.error = stage.approval = stage.workflow = None
    stage.output_size = stage.progress_size = 0
    stage.stop_reason = stage.stop_error = None
    stage.resets += 1
    if stage.step is not None:
        stage.step.arrival = 0.0
    transitions.move(run, stage, StageStatus.PENDING, ctx)


def _bypass_removed(run: Run, candidates: Sequence[Stage], ctx: DecisionContext) -> None:
    """What waited for a removed stage now waits for the stage that may append it again."""
    survivor: dict[int, int] = {}
    for stage in candidates:
        if stage.removed and stage.parent is not None:
            survivor[stage.position] = survivor.get(stage.parent, stage.parent)

    for stage in candidates:
        if not stage.removed and not survivor.keys().isdisjoint(stage.waits_for):
            stage.waits_for = list(
                dict.fromkeys(survivor.get(position, position) for position in stage.waits_for)
            )
            ctx.touch(run, stage)
