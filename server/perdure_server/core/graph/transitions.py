"""Changes a stage's status, and keeps its timer, its queue and its attempt consistent with the new status.

No other module sets `Stage.status`. The legal changes are listed in `state_machine.py`.
"""

from perdure._shared.enums import AttemptOutcome, StageStatus
from perdure_server.core import hints
from perdure_server.core.attempts import concurrency_slots, heartbeat_data
from perdure_server.core.changes import EndedAttempt
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import fair_queue, routing, state_machine
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.payloads import Payload

_UNREPORTED_STEP = (
    "the workflow was ended by force during a turn, so one more step may have run than is shown"
)


def move(
    run: Run, stage: Stage, status: StageStatus, ctx: DecisionContext, due_at: float | None = None
) -> None:
    """Set the stage's status and its timer, and make it leave or join the queue. To end a stage, call `end`."""
    # The timer fires no later than the deadline. A RUNNING stage is exempt, because `leases.grant` has already cut
    # its lease's timeout to the deadline.
    if stage.deadline is not None and status is not StageStatus.RUNNING:
        due_at = stage.deadline if due_at is None else min(due_at, stage.deadline)

    if stage.queued_at is not None:
        fair_queue.leave(run, stage, ctx)
    if status.is_terminal or stage.status.is_terminal or status is StageStatus.PENDING:
        stage.outcome_changed_in = run.outcomes_changed_in = run.next_version
    _set_status(stage, status)
    stage.due_at = due_at
    stage.ready_at, stage.limiter = None, ""
    stage.route = routing.first_route(stage) if status is StageStatus.READY else ""
    if status is StageStatus.READY and not (run.paused or run.is_waiting):
        stage.ready_at = ctx.now
        fair_queue.join(run, stage, ctx.now)
    ctx.touch(run, stage)


def fail_completed(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Turn a completed step into a failed one, without propagating the failure to the rest of the graph."""
    _set_status(stage, StageStatus.FAILED)
    stage.failing, stage.output_size = True, 0
    ctx.touch(run, stage)


def _set_status(stage: Stage, status: StageStatus) -> None:
    if status not in state_machine.NEXT[stage.status]:
        raise AssertionError(f"stage {stage.name!r} cannot go from {stage.status} to {status}")
    stage.status = status


def requeue(run: Run, stage: Stage, delay: float, ctx: DecisionContext) -> None:
    """Offer the stage to workers again after `delay`."""
    if delay > 0:
        move(run, stage, StageStatus.RETRY_SCHEDULED, ctx, due_at=ctx.now + delay)
    else:
        move(run, stage, StageStatus.READY, ctx)


def end(run: Run, stage: Stage, status: StageStatus, ctx: DecisionContext) -> None:
    """End an open stage with this status, and supersede its attempt. The caller then advances the graph."""
    # A workflow must not compensate while a step that it cancelled is still running. So such a step keeps its lease,
    # and blocks the stages that wait for it, until its handler has stopped or the lease has expired.
    is_running_step = stage.status is StageStatus.RUNNING and stage.in_workflow and stage.workflow is None
    kept_lease = stage.lease if is_running_step and status is StageStatus.CANCELLED else None

    if stage.waiting_since is not None:
        ctx.changes.waits.append((run.app, stage.status, ctx.now - stage.waiting_since))
        stage.waiting_since = None

    skipped = status is StageStatus.SKIPPED
    supersede(run, stage, AttemptOutcome.SKIPPED if skipped else AttemptOutcome.CANCELLED, ctx)

    stage.deadline, stage.lease = None, kept_lease
    # A step that keeps its lease gets a timer for the lease's expiry. After an outage, its current timer may be later
    # than that, because of a grace period, and the later time is used.
    expires_at = max(kept_lease.expires_at, stage.due_at or 0, ctx.now) if kept_lease else None
    move(run, stage, status, ctx, due_at=expires_at)
    stage.ended_at = ctx.now
    run.open_count -= 1
    if status is StageStatus.FAILED and run.failed_position is None and not stage.in_workflow:
        run.failed_position = stage.position
    if status is StageStatus.COMPLETED:
        stage.completions += 1
        stage.error = None


def mark_handler_stopped(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Drop the lease that a cancelled step kept while its handler ran. The caller then advances the graph."""
    stage.lease = stage.due_at = None
    ctx.touch(run, stage)


def end_skipped(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """End the stage as SKIPPED, with null as its output."""
    end(run, stage, StageStatus.SKIPPED, ctx)
    stage.output_size = 0
    ctx.store_for_stage(run, stage, Payload.OUTPUT, "null")


def prepare_new_input(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Before a child workflow's input is replaced, save the original, which its parent's history shows."""
    if stage.step is not None and stage.step.input_size and not stage.step.input_replaced:
        stage.step.input_replaced = True
        stage_key = (run.id, stage.position)
        ctx.copy(
            (*stage_key, Payload.INPUT.value), (*stage_key, Payload.FIRST_INPUT.value), stage.step.input_size
        )


def save_input(run: Run, stage: Stage, input_json: str, ctx: DecisionContext) -> None:
    stage.input_size = hints.size_with(input_json)
    if input_json:
        ctx.store_for_stage(run, stage, Payload.INPUT, input_json)


def save_output(run: Run, stage: Stage, output_json: str, ctx: DecisionContext) -> None:
    stage.output_size = hints.size_with(output_json)
    ctx.store_for_stage(run, stage, Payload.OUTPUT, output_json)


def supersede(run: Run, stage: Stage, outcome: AttemptOutcome, ctx: DecisionContext) -> None:
    """Drop the stage's lease, so that no later result of that attempt is accepted.

    If the attempt was still running, it is recorded with this outcome.
    """
    if stage.lease is not None and stage.status is StageStatus.RUNNING:
        record_attempt(run, stage, outcome, ctx)
        concurrency_slots.retain(run, stage, ctx)
        if stage.lease.allows_local_steps:
            heartbeat_data.warn(run, stage, _UNREPORTED_STEP, ctx)
    stage.lease = stage.sources = None


def record_attempt(
    run: Run, stage: Stage, outcome: AttemptOutcome, ctx: DecisionContext, error: bytes | None = None
) -> None:
    """Record how the leased attempt ended. A result that comes after its lease expired replaces the loss's record."""
    lease = stage.lease
    assert lease is not None

    key = (run.id, stage.position, stage.attempt_count)
    attempt = EndedAttempt(
        *key, lease.worker_id, lease.ready_at, lease.started_at, ctx.now, outcome, error, tag=lease.tag
    )
    ctx.end_attempt(run, stage, attempt)
