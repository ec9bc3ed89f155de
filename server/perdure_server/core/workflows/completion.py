"""Decides what becomes of a workflow's stage when its code has ended.

However the code ends, the steps that are still open are cancelled, so that child workflows can compensate. A
workflow that is to run again, for a retry or to continue as new, first waits for those steps to stop.
"""

from perdure._shared.enums import AttemptOutcome, StageStatus
from perdure.v1.worker_service_pb2 import TurnResult
from perdure_server.core import hints
from perdure_server.core.attempts import failures, heartbeat_data, leases
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import cancelling, progress, transitions
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage, StopReason
from perdure_server.core.model.workflow import CancelState, Restart, Workflow
from perdure_server.core.payloads import Payload
from perdure_server.core.rerun import resetting, rewinding
from perdure_server.core.workflows import continue_as_new, history

_RESTART_WARNING = (
    "the retry starts afresh and repeats the finished steps, since the code ran step {!r} after the failure; "
    "if that step undoes nothing, give it .options(compensates=False)"
)


def end(run: Run, stage: Stage, turn: TurnResult, changed: list[Stage], ctx: DecisionContext) -> None:
    """Apply a turn in which the code ended. `changed` are the stages that the turn has changed so far."""
    workflow = stage.workflow
    assert workflow is not None
    history.give_back_unseen_signals(run, stage, workflow, ctx)

    # When a child workflow returns, its result takes the `arrival` of the last outcome that its code saw. So the parent
    # sees the result in the same order among the run's signals, however late the child's worker was.
    last = history.step_of(run, stage, workflow.consumed)
    if stage.step and last and last.step and turn.HasField("output_json"):
        stage.step.arrival = last.step.arrival
    if turn.HasField("output_json") and _is_stop_too_late(run, stage, workflow):
        workflow.cancel_state, stage.stop_reason, stage.stop_error = CancelState.TOO_LATE, None, None

    # If the code continues as new before it has seen its cancel entry, the restarted code is cancelled instead.
    if turn.HasField("failure"):
        _record_failure(run, stage, workflow, turn, ctx)
    elif turn.HasField("continue_input_json") and (
        turn.continued_before_cancel or not workflow.has_seen_cancel
    ):
        transitions.record_attempt(run, stage, AttemptOutcome.SUCCEEDED, ctx)
        workflow.restart = Restart.CONTINUE
    else:
        outcome = AttemptOutcome.SUCCEEDED if turn.HasField("output_json") else AttemptOutcome.CANCELLED
        transitions.record_attempt(run, stage, outcome, ctx)
    stage.lease = None

    if stage.stop_reason == StopReason.RERUN and not workflow.restart:
        workflow.restart = Restart.RERUN
    if workflow.restart:
        transitions.move(run, stage, StageStatus.SUSPENDED, ctx)
    else:
        changed += _end_stage(run, stage, turn, ctx)
    progress.advance(run, [*changed, *cancelling.cancel(run, run.at(stage.children), ctx), stage], ctx)

    if workflow.restart == Restart.CONTINUE:
        next_input = hints.attach(turn.continue_input_json, turn.continue_input_hints)
        if run.children_have_settled(stage):
            transitions.prepare_new_input(run, stage, ctx)
            transitions.save_input(run, stage, next_input, ctx)
            continue_as_new.apply(run, stage, ctx)
        else:
            workflow.next_input_size = hints.size_with(next_input)
            ctx.store_for_stage(run, stage, Payload.NEXT_INPUT, next_input or "null")


def _is_stop_too_late(run: Run, stage: Stage, workflow: Workflow) -> bool:
    """Return whether code that has returned was never cancelled, because it had to get an entity's answer first.

    All its work is then done, so it would be wrong to report it as cancelled or timed out.
    """
    if workflow.cancel_state is not CancelState.REQUESTED:
        return False
    return stage.stop_reason in (StopReason.CANCEL, StopReason.FAIL) and any(
        child.outlasts_stop
        and (step.entry == workflow.consumed or step.entry_at >= workflow.asked_to_stop_at)
        for child, step in run.steps_of(stage)
    )


def run_again(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Retry a workflow or continue it as new, now that its steps have stopped and any retry delay has passed."""
    workflow, stage_key = stage.workflow, (run.id, stage.position)
    assert workflow is not None
    if workflow.restart == Restart.RETRY:
        _retry(run, stage, ctx)
        return

    transitions.prepare_new_input(run, stage, ctx)
    stage.input_size = workflow.next_input_size
    ctx.copy((*stage_key, Payload.NEXT_INPUT.value), (*stage_key, Payload.INPUT.value), stage.input_size)
    continue_as_new.apply(run, stage, ctx)


def _record_failure(
    run: Run, stage: Stage, workflow: Workflow, turn: TurnResult, ctx: DecisionContext
) -> None:
    """Record the error that ended the code, and schedule a retry if the workflow has one left."""
    met_at = min(max(turn.failed_at, 1), workflow.consumed) if turn.failed_at else workflow.consumed
    workflow.failed_at = min(workflow.failed_at or met_at, met_at)
    workflow.uncompensated = turn.uncompensated

    retry = leases.retry_for(run, stage, turn.failure, ctx)
    error = failures.stored(turn.failure)
    failures.set_error(run, stage, error, ctx)
    transitions.record_attempt(run, stage, AttemptOutcome.FAILED, ctx, error)
    if retry is not None:
        workflow.restart = Restart.RETRY
        workflow.restart_at = ctx.now + leases.use_retry(stage, retry, turn.failure, ctx)


def _end_stage(run: Run, stage: Stage, turn: TurnResult, ctx: DecisionContext) -> list[Stage]:
    """End the workflow's stage according to its stop reason and its last turn. Return other stages to advance."""
    if stage.stop_reason == StopReason.SKIP:
        transitions.end_skipped(run, stage, ctx)
        return list(run.at(stage.dependents))

    if stage.stop_reason == StopReason.FAIL or turn.HasField("failure"):
        if stage.stop_error:
            failures.set_error(run, stage, stage.stop_error, ctx)
        transitions.end(run, stage, StageStatus.FAILED, ctx)
    elif turn.HasField("output_json"):
        transitions.save_output(run, stage, hints.attach(turn.output_json, turn.output_hints) or "null", ctx)
        transitions.end(run, stage, StageStatus.COMPLETED, ctx)
    else:
        transitions.end(run, stage, StageStatus.CANCELLED, ctx)
    return []


def _retry(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Resume the workflow from its failure, as a rerun does, or start it afresh if its code has compensated."""
    plan = rewinding.Plan(run, force=True, restarts_compensated=True)
    plan.retry(stage)
    reason, error, deadline = stage.stop_reason, stage.stop_error, stage.deadline
    descendants = resetting.descendants(run, stage)

    if stage in plan.resets:
        # The workflow was asked to stop during its retry delay. It has compensated already, so its code need not
        # run again.
        if reason is not None:
            _stop_without_code(run, stage, ctx)
            return
        if undo := rewinding.compensation(stage, run.at(stage.children)):
            heartbeat_data.warn(run, stage, _RESTART_WARNING.format(undo.name), ctx)
        resetting.forget_history(run, stage, ctx)
        stage.resets += 1
    else:
        resetting.reset(run, resetting.downstream(run, plan.resets, within=stage), ctx)
        rewinding.apply(plan, ctx)

    stage.deadline = deadline
    transitions.move(run, stage, StageStatus.READY, ctx)
    resetting.rebuild_below(run, stage, descendants, ctx)
    if reason is not None:
        progress.advance(run, cancelling.stop(run, stage, reason, ctx, error), ctx)


def _stop_without_code(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Finish stopping a workflow without giving its code another turn."""
    assert stage.workflow is not None
    if stage.stop_reason == StopReason.RERUN:
        stage.workflow.restart = Restart.RERUN
        transitions.move(run, stage, StageStatus.SUSPENDED, ctx)
    else:
        stage.workflow.restart = None
        progress.advance(run, [stage, *_end_stage(run, stage, TurnResult(), ctx)], ctx)
