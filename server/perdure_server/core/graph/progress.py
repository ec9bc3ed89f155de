"""Adds stages to a run's graph, and propagates the consequences of each stage's end through it.

Two facts propagate. *Failure* propagates at once, so a stage that can no longer run becomes UPSTREAM_FAILED without
delay. *Settling* propagates only when a stage, its dependencies and its descendants have all ended. A stage begins
once its dependencies have settled, so a `run_if_failed` stage never overtakes work that is still running.

Only `core/rerun/` ever takes either fact back, so each edge is visited a bounded number of times between reruns.
"""

from collections import deque
from collections.abc import Iterable, Sequence

from perdure._shared.enums import ErrorCode, RunStatus, StageStatus
from perdure.v1.worker_service_pb2 import Failure
from perdure_server.core import hints
from perdure_server.core.attempts import failures
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import cancelling, specs, transitions
from perdure_server.core.graph.planning import Planned
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import STAGE_BYTES, Stage
from perdure_server.core.payloads import Payload
from perdure_server.core.runs import causes, ending
from perdure_server.core.waits import taken_signals
from perdure_server.core.workflows import compensations, history

_SATISFYING = (StageStatus.COMPLETED, StageStatus.SKIPPED)
_UPSTREAM_ERROR = failures.stored(
    Failure(code=ErrorCode.INVALID_STATE, message="a stage that it depends on did not complete")
)


def add(run: Run, planned: Sequence[Planned], parent: Stage | None, ctx: DecisionContext) -> list[Stage]:
    """Add the planned stages as PENDING, and return them. The caller then advances the graph."""
    added = [_create(run, new, parent, ctx) for new in planned]
    run.index(added)
    run.next_position += len(added)
    run.stage_count += len(added)
    run.open_count += len(added)

    for stage in added:
        for position in stage.waits_for:
            stage.follows_failure |= _passes_failure(run.stages[position], stage)
    return added


def advance(run: Run, changed: Iterable[Stage], ctx: DecisionContext) -> None:
    """Apply everything that follows from these stages having been added, changed or ended.

    This begins the stages that are no longer blocked, propagates failure and settling, writes entries in workflows'
    histories, and ends the run if no stage is still open and no rerun is pending.
    """
    unreviewed = deque([*changed, *taken_signals.deliver_returned(run, ctx)])
    while unreviewed:
        stage = unreviewed.popleft()
        # A PENDING stage with a stop reason is waiting for a pending rerun, and must not begin.
        if stage.status is StageStatus.PENDING and stage.stop_reason is None:
            _begin_if_unblocked(run, stage, ctx)
            # A later compensation may have been waiting only for this step to begin, and not to end. See
            # `compensations.py`.
            if stage.step is not None and stage.dependents and stage.began_at is not None:
                unreviewed += run.at(stage.dependents)
        if stage.status.is_terminal:
            unreviewed += _spread_failure(run, stage, ctx)
            unreviewed += _settle(run, stage, ctx)
        elif stage.workflow is not None:
            history.review(run, stage, ctx)
        if run.returned_signals:
            unreviewed += taken_signals.deliver_returned(run, ctx)

    if run.open_count == 0 and not run.status.is_terminal:
        # An ended run has no timers, so it does not wait for the attempts of cancelled steps to stop.
        if unstopped := [stage for stage in run.stages.values() if stage.lease is not None]:
            for stage in unstopped:
                transitions.mark_handler_stopped(run, stage, ctx)
            advance(run, unstopped, ctx)
        elif run.pending_rerun is None:
            _end_run(run, ctx)


def begin(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Begin a stage whose dependencies have ended. It may end at once, so the caller then advances the graph."""
    if run.is_waiting:
        # The stage gets no timer. `admission.begin` calls this function again.
        transitions.move(run, stage, StageStatus.SLEEPING, ctx)
        return

    stage.began_at = stage.began_at or ctx.now
    if run.is_delayed(ctx.now):
        transitions.move(run, stage, StageStatus.SLEEPING, ctx, due_at=run.starts_at)
    else:
        stage.kind.begin(run, stage, ctx)


def complete(run: Run, stage: Stage, output_json: str, ctx: DecisionContext) -> None:
    """End an open stage as COMPLETED, and advance its children and the stages that wait for it."""
    transitions.save_output(run, stage, output_json, ctx)
    transitions.end(run, stage, StageStatus.COMPLETED, ctx)
    advance(run, [stage, *run.at(stage.children)], ctx)


def fail(run: Run, stage: Stage, error: bytes, ctx: DecisionContext) -> None:
    """End an open stage as FAILED, cancel its open children, and advance the graph."""
    failures.set_error(run, stage, error, ctx)
    transitions.end(run, stage, StageStatus.FAILED, ctx)
    advance(run, [stage, *cancelling.cancel(run, run.at(stage.children), ctx)], ctx)


def sources(run: Run, stage: Stage) -> list[int]:
    """Return the positions of the stages whose outputs `stage` reads."""
    parent = run.parent_of(stage)
    if stage.step is not None and parent is not None:
        return _steps_read(run, parent, specs.read(stage.spec).reads, stage.step.asked_at)

    if not stage.in_sequence:
        # A rerun may have removed a stage that `depends_on` names.
        direct = [
            run.by_name[name] for name in specs.read(stage.spec).depends_on or () if name in run.by_name
        ]
    elif stage.waits_for:
        direct = _branch_ends(run, stage)
    else:
        direct = [parent] if parent is not None and not stage.spawned else []

    found: dict[int, Stage] = {}
    for source in direct:
        # The outputs of a source's descendants are read too, but only if the source has settled. An unsettled source is
        # usually an ancestor of this stage, whose other descendants may still be running.
        if not source.settled or not source.children:
            found[source.position] = source
        elif source.position not in found:
            found.update((member.position, member) for member in run.own_subtree(source))
    return [position for position, source in found.items() if source.status is StageStatus.COMPLETED]


def _branch_ends(run: Run, stage: Stage) -> list[Stage]:
    """Return the last stage of each branch that a stage without `depends_on` waits for.

    These are the stage's dependencies that none of its other dependencies waits for.
    """
    joined = list(run.at(stage.waits_for))
    passed_on = {position for earlier in joined for position in earlier.waits_for}
    return [earlier for earlier in joined if earlier.position not in passed_on or earlier is joined[-1]]


def _steps_read(run: Run, workflow: Stage, handler: str, asked_at: int) -> list[int]:
    """Return the positions of the workflow's completed calls of `handler`, for a step's `reads` option.

    Only outcomes up to the entry `asked_at` count, so the list is the same for every attempt and every page.
    """
    return [
        earlier.position
        for earlier in run.at(workflow.children if handler else ())
        if earlier.handler == handler
        and earlier.status is StageStatus.COMPLETED
        and earlier.step is not None
        and 0 < earlier.step.entry <= asked_at
    ]


def _create(run: Run, new: Planned, parent: Stage | None, ctx: DecisionContext) -> Stage:
    spec, input_json = new.spec, new.input_json
    stage = Stage(
        position=new.position,
        name=new.name,
        parent=None if parent is None else parent.position,
        waits_for=new.waits_for,
        kind=new.kind,
        handler=spec.handler if new.kind.runs_handler else "",
        priority=run.priority if spec.priority is None else spec.priority,
        in_sequence=spec.depends_on is None,
        run_if_failed=new.run_if_failed,
        continue_on_failure=spec.continue_on_failure,
        spec=spec.data,
        fingerprint=new.fingerprint,
        in_workflow=parent is not None and (parent.in_workflow or parent.workflow is not None),
        input_size=hints.size_with(input_json),
        created_at=ctx.now,
        step=new.step,
        queue=spec.queue,
    )
    stage.size = stage.measure()
    run.stage_bytes += STAGE_BYTES + stage.size
    new.former = run.keys.assign(stage, parent)
    if input_json:
        ctx.store_for_stage(run, stage, Payload.INPUT, input_json)
    ctx.changes.new_stages.add(stage)
    ctx.touch(run, stage)
    return stage


def _end_run(run: Run, ctx: DecisionContext) -> None:
    """Give a run whose stages have all ended its final status."""
    for stage in run.stages.values():
        # A stage can depend on a workflow's step, whose failure does not fail the run. If that left the stage
        # UPSTREAM_FAILED and nothing else has failed, the stage itself becomes the run's failure.
        if (
            stage.status is StageStatus.UPSTREAM_FAILED
            and not stage.in_workflow
            and run.failed_position is None
        ):
            run.failed_position = stage.position
            failures.set_error(run, stage, _UPSTREAM_ERROR, ctx)
            ctx.touch(run, stage)

    # Rerunning a failed compensation reopens a cancelled run as RUNNING, but the run must still end CANCELLED.
    was_cancelled = any(stage.status is StageStatus.CANCELLED for stage in run.at(run.top_level))
    if was_cancelled or (run.status is RunStatus.CANCELLING and not _is_cancel_too_late(run)):
        run.status = RunStatus.CANCELLED
    else:
        run.status = RunStatus.COMPLETED if run.failed_position is None else RunStatus.FAILED
    if run.status is RunStatus.FAILED and run.failed_position is not None:
        causes.note(run, run.stages[run.failed_position])
    run.ended_at = ctx.now
    ctx.touch(run)
    ending.apply(run, ctx)


def _is_cancel_too_late(run: Run) -> bool:
    """Return whether the cancel has stopped nothing, because the run's workflows returned before they could be told."""
    if any(stage.status is not StageStatus.COMPLETED for stage in run.at(run.top_level)):
        return False
    stages = [stage for stage in run.stages.values() if not stage.in_workflow]
    return any(stage.outlasts_stop for stage in stages) and all(
        stage.status is StageStatus.COMPLETED and stage.stop_reason is None for stage in stages
    )


def _begin_if_unblocked(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Begin a PENDING stage if nothing blocks it, or end it as UPSTREAM_FAILED if it can never run."""
    if stage.follows_failure and not stage.run_if_failed:
        transitions.end(run, stage, StageStatus.UPSTREAM_FAILED, ctx)
    elif _prerequisites_settled(run, stage) and not _waits_for_parent(run, stage):
        begin(run, stage, ctx)


def _waits_for_parent(run: Run, stage: Stage) -> bool:
    """Return whether an appended stage's parent is still open, as it is while the parent awaits approval."""
    return stage.parent is not None and not stage.spawned and not run.stages[stage.parent].status.is_terminal


def _passes_failure(earlier: Stage, later: Stage) -> bool:
    """Return whether failure passes along the edge from `earlier` to `later`.

    A stage without `depends_on` depends on all its earlier siblings, but has edges only as far back as the previous
    such stage. So a failure must pass through that previous stage, even if it has `run_if_failed` and succeeds.
    """
    return earlier.failing or (earlier.follows_failure and earlier.in_sequence and later.in_sequence)


def _spread_failure(run: Run, ended: Stage, ctx: DecisionContext) -> list[Stage]:
    """Propagate the stage's failure or cancellation, if any, and return the dependents that it newly reaches.

    The stage and its ancestors become `failing`, and their dependents get `follows_failure`.
    """
    if ended.status in _SATISFYING or (ended.continue_on_failure and ended.status is StageStatus.FAILED):
        return []

    spreading = []
    stage: Stage | None = ended
    while stage is not None and not stage.failing:
        stage.failing = True
        ctx.touch(run, stage)
        spreading.append(stage)

        # A step's failure goes to its workflow's code, and does not make the workflow fail.
        if stage.step is not None:
            break

        # A child that was cancelled because its parent failed must not override the parent's `continue_on_failure`.
        stage = run.parent_of(stage)
        if ended.status is StageStatus.CANCELLED and stage and stage.status is StageStatus.FAILED:
            break

    reached = []
    while spreading:
        earlier = spreading.pop()
        for later in run.at(earlier.dependents):
            if not later.follows_failure and _passes_failure(earlier, later):
                later.follows_failure = True
                ctx.touch(run, later)
                reached.append(later)
                spreading.append(later)
    return reached


def _settle(run: Run, ended: Stage, ctx: DecisionContext) -> list[Stage]:
    """Mark an ended stage as settled if its handler has stopped and its dependencies and children have settled.

    If so, return its dependents and its parent, for the caller to advance.
    """
    if ended.settled or ended.lease is not None or not _prerequisites_settled(run, ended):
        return []
    if not run.children_have_settled(ended):
        return []

    ended.settled = True
    ctx.touch(run, ended)
    # A workflow can end without a last turn, as in a forced cancel. So here too, the signals that its waits took but
    # its code never saw become unread again.
    if ended.workflow is not None:
        history.give_back_unseen_signals(run, ended, ended.workflow, ctx)
    if ended.step is not None:
        history.queue_outcome(run, ended, ctx)
    return list(run.at(ended.dependents if ended.parent is None else [*ended.dependents, ended.parent]))


def _prerequisites_settled(run: Run, stage: Stage) -> bool:
    """Return whether none of the stage's dependencies blocks it any longer."""
    while stage.settled_prerequisites < len(stage.waits_for):
        earlier = run.stages[stage.waits_for[stage.settled_prerequisites]]
        # A childless stage that was skipped early, before its own dependencies had ended, no longer blocks the stages
        # that name it in `depends_on`. A stage without `depends_on` still waits for everything before it.
        skipped_early = (
            earlier.status is StageStatus.SKIPPED and not earlier.children and not stage.in_sequence
        )
        if not earlier.settled and not skipped_early and not compensations.may_follow(stage, earlier):
            return False
        stage.settled_prerequisites += 1
    return True
