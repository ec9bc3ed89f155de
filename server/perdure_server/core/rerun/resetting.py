"""Resets and removes stages, for a rerun, a skip, or a workflow that starts again.

`graph/progress.py` only ever sets a stage's `failing`, `follows_failure` and `settled` flags, and cannot clear them. So
after any change here, `rebuild` clears those flags and computes them again from the stages' statuses.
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
from perdure_server.core.runs import causes, streams

_DECISIONS_KEPT = 10


def descendants(run: Run, workflow: Stage) -> list[Stage]:
    return list(run.subtree(workflow))[1:]


def downstream(
    run: Run, roots: Iterable[Stage], after: Iterable[Stage] = (), within: Stage | None = None
) -> set[Stage]:
    """Return the roots, their descendants, and every stage that waits for any of them, directly or not.

    The stages that wait for a stage in `after` are included too, but not that stage itself. If `within` is an open
    workflow that contains the roots, the stages that wait for that workflow are left out.
    """
    found: set[Stage] = set()
    awaited = {within}
    unvisited = list(roots)

    def follow(stage: Stage | None) -> None:
        # Rerunning a child does not rerun its parent, but it does reset the parent's dependents.
        while stage is not None and stage not in awaited:
            awaited.add(stage)
            # A dependency between steps only orders a compensation. The later step does not use the earlier step's
            # result.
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
    """Remove an open workflow's steps and history, so that its code starts afresh. The caller then rebuilds."""
    remove(run, run.at(workflow.children), ctx)
    streams.withdraw_all(run, workflow, ctx)
    workflow.workflow = None


def remove(
    run: Run, roots: Iterable[Stage], ctx: DecisionContext, preserved: frozenset[Stage] = frozenset()
) -> None:
    """Remove stages and their descendants from the run, and give back the signals that they took.

    The effects of the `preserved` stages must not happen again, so a stage that replaces one of them gets the same
    idempotency key. If the preserved stage is a completed step with no children, and is neither a workflow nor a wait
    for a signal, a replacement with the same input also gets its output, without running. If it is a workflow that
    has continued as new, such a replacement begins at its latest continuation.
    """
    for member in [member for root in roots for member in run.subtree(root)]:
        completed = member.status is StageStatus.COMPLETED
        is_single = (
            member.step is not None
            and not member.children
            and not isinstance(member.kind, WorkflowKind | SignalWaitKind)
        )
        outcome = (member.output_size, member.approval, member.earlier_decisions)
        keeps_outcome = member in preserved and completed and is_single
        first_chunk = member.first_chunk
        if keeps_outcome:
            streams.keep_all(member)

        _clear(run, member, ctx)
        member.removed = True
        if member in preserved:
            member.completions -= completed
            if keeps_outcome:
                member.output_size, member.approval, member.earlier_decisions = outcome
                member.first_chunk = first_chunk
        else:
            _forget_continuations(member)


def drop_preserved(run: Run, stages: Iterable[Stage], ctx: DecisionContext) -> None:
    """Undo `preserved` for the removed steps of these stages that are not replaced yet, so that they run again."""
    for member in {member: None for stage in stages for member in run.keys.replaceable_below(stage)}:
        is_continued = isinstance(member.kind, WorkflowKind) and member.kind.continuations
        if member.output_size or member.error or is_continued:
            member.completions += member.output_size > 0
            member.output_size, member.error, member.approval = 0, None, None
            streams.withdraw_all(run, member, ctx)
            _forget_continuations(member)
            ctx.touch(run, member)


def _forget_continuations(removed: Stage) -> None:
    """Make the child workflow that replaces this stage begin with its first input, and give its steps new keys."""
    if isinstance(removed.kind, WorkflowKind) and removed.kind.continuations:
        removed.restarted_from = [*removed.restarted_from, removed.kind.continuations]
        removed.kind.continuations = 0


def reset(run: Run, to_reset: Iterable[Stage], ctx: DecisionContext) -> None:
    """Make stages PENDING again, and remove their descendants. The caller then rebuilds the run."""
    for stage in sorted(to_reset, key=lambda stage: stage.position):
        if not stage.removed:
            remove(run, run.at(stage.children), ctx)
            _clear(run, stage, ctx)


def rebuild(run: Run, ctx: DecisionContext) -> None:
    """Reopen the run if it has ended, and recompute its indexes, its counts and its stages' flags."""
    ctx.spend(len(run.stages) * VISIT_COST)
    _bypass_removed(run, list(run.stages.values()), ctx)
    run.reindex()
    if run.status.is_terminal:
        run.status, run.ended_at = RunStatus.PAUSED if run.paused else RunStatus.RUNNING, None
        causes.forget(run)

    all_stages = list(run.stages.values())
    failed = [stage for stage in all_stages if stage.status is StageStatus.FAILED and not stage.in_workflow]
    run.failed_position = min(failed, key=lambda stage: stage.ended_at or 0).position if failed else None
    run.stage_count = len(all_stages)
    run.open_count = sum(not stage.status.is_terminal for stage in all_stages)
    _recompute(run, all_stages, ctx)


def rebuild_below(run: Run, workflow: Stage, former: Sequence[Stage], ctx: DecisionContext) -> None:
    """Like `rebuild`, after changes only under an open workflow whose steps had all ended.

    `former` are the workflow's descendants from before those changes.
    """
    # Usually no dependency links these stages to the rest of the run, which then need not be visited.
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
    """Clear `settled`, `failing` and `follows_failure`, except on `failure_stays`, and advance the graph again.

    Only the stages whose state comes out different are written.
    """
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
    """Return the parts of a stage's state that `_recompute` can change."""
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
    """Make one stage PENDING, and drop its attempt, its outcome, its chunks and its workflow's history."""
    transitions.supersede(run, stage, AttemptOutcome.RESET, ctx)
    stage.kind.reset(run, stage, ctx)
    streams.withdraw_all(run, stage, ctx)

    if stage.approval is not None and stage.approval.decision is not None:
        stage.earlier_decisions = (*stage.earlier_decisions, stage.approval.decision)[-_DECISIONS_KEPT:]
    stage.deadline = stage.began_at = stage.ended_at = stage.waiting_since = None
    stage.error = stage.approval = stage.workflow = None
    stage.output_size = stage.progress_size = 0
    stage.stop_reason = stage.stop_error = None
    stage.resets += 1
    if stage.step is not None:
        stage.step.arrival = 0.0
    transitions.move(run, stage, StageStatus.PENDING, ctx)


def _bypass_removed(run: Run, candidates: Sequence[Stage], ctx: DecisionContext) -> None:
    """Redirect each dependency on a removed stage to that stage's nearest remaining ancestor.

    The ancestor may add the removed stage again when it reruns.
    """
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
