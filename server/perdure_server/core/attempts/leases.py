"""Grants and renews leases, and ends them by failure, timeout or expiry.

A stage has at most one lease, and only a result that carries that lease's token is accepted. So a handler may run
more than once, but only one attempt decides the stage's outcome.

Expiry and timeout differ. A lease *expires* when its worker stops renewing it: the stage is offered again at no
cost in retries, and a late result still counts until a new lease is granted. An attempt *times out* when it runs
for too long: that is a failure, and a late result is refused.
"""

from collections.abc import Mapping
from math import inf
from typing import Any, NamedTuple

from perdure._shared.enums import AttemptOutcome, ErrorCode, StageStatus
from perdure._shared.errors import InvalidRequest
from perdure._shared.limits import WORKFLOW_RULES
from perdure._shared.validation import poll_timeout
from perdure.v1 import pipeline_pb2
from perdure.v1.worker_service_pb2 import Failure, HandlerOffer, Notes
from perdure_server.core.attempts import concurrency_slots, failures, heartbeat_data
from perdure_server.core.attempts.tokens import Token, tag_of
from perdure_server.core.changes import EndedAttempt
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import progress, routing, specs, transitions
from perdure_server.core.kinds.handler import HandlerKind
from perdure_server.core.model.lease import Lease
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.model.workflow import LostTurn
from perdure_server.core.runs import run_context, streams
from perdure_server.core.workflows import history

# A renewal that would extend the lease by less than this fraction of a lease period is not written.
_MIN_EXTENSION = 0.1
_SHORTEST_TIMEOUT = 0.001
_LONGEST_STALL_SECONDS = 60
_LONGEST_BUSY_GRACE_SECONDS = 120
# The details of the error of a workflow that is stalled only because its worker is too old.
NEEDS_NEWER_WORKER = '{"needs": "newer_worker"}'


class Offer(NamedTuple):
    """What a worker declares about one handler that it serves."""

    # The handler's default retry, poll and timeout options.
    defaults: Mapping[str, Any] = {}
    workflow: bool = False
    input_only: bool = False
    # The newest version of the workflow rules that both the worker and this server know.
    workflow_rules: int = 1
    local_steps: bool = False
    version: int = 1
    # The worker's `Abilities.tags`.
    tags: tuple[str, str] = ("", "")

    @classmethod
    def of(cls, message: HandlerOffer, tags: tuple[str, str] = ("", "")) -> "Offer":
        rules = min(max(message.workflow_rules, 1), WORKFLOW_RULES)
        return cls(
            specs.attempt_options(message),
            message.workflow,
            message.input_only,
            rules,
            message.local_steps,
            message.version or 1,
            tags,
        )


def grant(run: Run, stage: Stage, worker_id: str, offer: Offer, ctx: DecisionContext) -> Token:
    """Lease a READY stage to a worker, which begins a new attempt, and return the lease's token."""
    nonce = f"{ctx.random.getrandbits(64):016x}"
    return _grant(run, stage, worker_id, offer, nonce, ctx.now, ctx)


def grant_to_local_step(
    run: Run, stage: Stage, turn: Lease, offer: Offer, started_at: float, ctx: DecisionContext
) -> Token:
    """Lease a new step to the worker that began it at `started_at`, under the lease `turn` of its workflow."""
    return _grant(run, stage, turn.worker_id, offer, turn.nonce, started_at, ctx)


def _grant(
    run: Run, stage: Stage, worker_id: str, offer: Offer, nonce: str, started_at: float, ctx: DecisionContext
) -> Token:
    # The stage's own options override the handler's defaults.
    options = {**offer.defaults, **specs.read(stage.spec).options}
    retry, poll, timeout = options.get("retry"), options.get("poll"), options.get("timeout_seconds")

    is_workflow = offer.workflow or stage.workflow is not None
    if ctx.policies and (limit := ctx.policies.effective(run, stage, is_workflow=is_workflow).timeout):
        timeout = min(timeout or inf, limit)

    if is_workflow:
        if stage.workflow is None:
            history.begin(
                run, stage, offer.workflow_rules, f"{ctx.random.getrandbits(128):032x}", ctx.now, ctx
            )
        assert stage.workflow is not None
        stage.workflow.version = routing.required_version(stage) or offer.version
        routing.note_turn(stage.workflow, *offer.tags)
        history.refresh_entry_times(run, stage, ctx)
        # A workflow's timeout covers all its turns, so it becomes the stage's deadline.
        if stage.deadline is None and timeout is not None and stage.stop_reason is None:
            stage.deadline = ctx.now + timeout
        timeout = None
    elif poll is not None and (state := HandlerKind.of(stage)).poll_started_at is None:
        state.poll_started_at = ctx.now
        stage.deadline = ctx.now + poll_timeout(poll)
    if stage.deadline is not None:
        timeout = min(timeout or inf, max(stage.deadline - ctx.now, _SHORTEST_TIMEOUT))

    # Until now, a late result of an attempt whose lease had expired would have counted, and its chunks with it.
    streams.withdraw_unsaved(run, stage, ctx)
    stage.attempt_count += 1
    stage.lease = lease = Lease(
        nonce=nonce,
        tag=tag_of(nonce),
        worker_id=worker_id,
        ready_at=stage.ready_at or started_at,
        started_at=started_at,
        expires_at=ctx.now + ctx.lease_seconds,
        progress_at=started_at,
        timeout=timeout,
        progress_timeout=None if is_workflow else options.get("progress_timeout_seconds"),
        options=HandlerOffer(retry=retry, poll=poll).SerializeToString() if retry or poll else b"",
    )
    transitions.move(run, stage, StageStatus.RUNNING, ctx, due_at=lease.expires_at)
    return Token(run.id, stage.position, stage.attempt_count, lease.nonce)


def needs_newer_worker(run: Run, stage: Stage, offer: Offer, ctx: DecisionContext) -> bool:
    """Stall a READY workflow if this worker is too old to replay its history. Return whether it stalled."""
    if stage.workflow is None or not offer.workflow or stage.workflow.rules <= offer.workflow_rules:
        return False

    stage.lease = None
    routing.note_turn(stage.workflow, *offer.tags)
    routing.note_misfit(stage.workflow)
    why = "its history began on a worker with a newer release of Perdure than the one that asked for it"
    stall(run, stage, f"{why}; upgrade every worker that serves {stage.handler!r}", ctx, NEEDS_NEWER_WORKER)
    return True


def back_off_again(run: Run, stage: Stage, ctx: DecisionContext) -> bool:
    """Back off once more if a stage has lost two or more leases, and became READY when no worker was asking.

    Otherwise all such stages would be waiting when a crashed worker restarts, and it would get the stage that
    crashes it together with the innocent stages again. Return whether the stage was delayed.
    """
    lease = stage.lease
    if lease is None or lease.backed_off_again or stage.queued_at == ctx.now:
        return False
    if (losses := HandlerKind.of(stage).loss_count) < 2:
        return False

    lease.backed_off_again = True
    transitions.requeue(run, stage, failures.loss_delay(losses, ctx.lease_seconds, ctx.random), ctx)
    return True


def stage_for_token(run: Run, token: Token, ctx: DecisionContext) -> Stage | None:
    """Return the token's stage, or None if the token is stale. Time the attempt out if its deadline has passed."""
    stage = token.stage_in(run)
    if stage is None:
        return None

    lease = stage.lease
    assert lease is not None
    if ctx.now >= lease.deadline and ctx.now >= grace_ends_at(run, lease, ctx):
        if stage.status is StageStatus.RUNNING:
            _time_out(run, stage, lease, ctx)
        return None
    return stage


def renew(run: Run, token: Token, notes: Notes, ctx: DecisionContext) -> None:
    """Apply a heartbeat: store its logs, chunks and progress, and extend the lease unless it has expired."""
    if (cancelled := token.stopping_in(run)) and cancelled.lease is not None:
        cancelled.due_at = cancelled.lease.expires_at = ctx.now + ctx.lease_seconds
        ctx.touch(run, cancelled)

    stage = stage_for_token(run, token, ctx)
    if stage is None:
        # A secret is masked even if its attempt no longer counts, since it may be in the run's inputs and outputs.
        run_context.mask(run, notes.secrets_json, ctx)
        concurrency_slots.renew(run, token, ctx)
        return

    heartbeat_data.save_logs(run, stage, notes, ctx)
    if heartbeat_data.has_gap(stage, notes):
        lose_now(run, stage, ctx)
        return
    try:
        heartbeat_data.check(stage, notes)
    except InvalidRequest as error:
        concurrency_slots.retain(run, stage, ctx)
        fail(run, stage, failures.from_refusal(error), ctx)
        return

    heartbeat_data.save_work(run, stage, notes, ctx)
    extend(run, stage, ctx)


def extend(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Extend the lease of a RUNNING stage to one lease period from now."""
    lease = stage.lease
    if lease is None or stage.status is not StageStatus.RUNNING:
        return

    expires_at = ctx.now + ctx.lease_seconds
    gains_little = 0 <= expires_at - lease.expires_at < _MIN_EXTENSION * ctx.lease_seconds
    if lease.confirmed and gains_little and stage not in ctx.changes.stages:
        return

    lease.confirmed = True
    lease.expires_at = expires_at
    due_at = max(min(expires_at, lease.deadline), grace_ends_at(run, lease, ctx))
    transitions.move(run, stage, StageStatus.RUNNING, ctx, due_at)


def expire(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Handle the timer of a RUNNING stage: allow a grace period, time the attempt out, or record a lost lease."""
    lease = stage.lease
    assert lease is not None

    if ctx.now < (ends_at := grace_ends_at(run, lease, ctx)):
        transitions.move(run, stage, StageStatus.RUNNING, ctx, due_at=ends_at)
    elif lease.confirmed and lease.deadline <= lease.expires_at:
        _time_out(run, stage, lease, ctx)
    else:
        _lose(run, stage, lease, ctx)


def release(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Requeue a stage that its worker has handed back, without using a retry. Do nothing if the lease has expired."""
    if stage.status is StageStatus.RUNNING:
        transitions.record_attempt(run, stage, AttemptOutcome.RELEASED, ctx)
        streams.withdraw_unsaved(run, stage, ctx)
        stage.lease = None
        transitions.requeue(run, stage, 0, ctx)


def record_lost_attempt(
    run: Run, stage: Stage, worker_id: str, started_at: float, ctx: DecisionContext
) -> None:
    """Give a new step a first attempt that was lost, with no lease."""
    stage.attempt_count = HandlerKind.of(stage).loss_count = 1
    times, outcome = (started_at, started_at, ctx.now), AttemptOutcome.LEASE_LOST
    error = failures.stored(_loss(worker_id, 1))
    ctx.end_attempt(run, stage, EndedAttempt(run.id, stage.position, 1, worker_id, *times, outcome, error))


def record_success_under(
    run: Run, stage: Stage, turn: Lease, started_at: float, ctx: DecisionContext
) -> None:
    """Give a new step a first attempt that succeeded under the lease `turn` of its workflow."""
    stage.attempt_count = 1
    times, outcome = (started_at, started_at, ctx.now), AttemptOutcome.SUCCEEDED
    ctx.end_attempt(
        run, stage, EndedAttempt(run.id, stage.position, 1, turn.worker_id, *times, outcome, tag=turn.tag)
    )


def lose_now(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Treat the stage's lease as expired, unless it has expired already."""
    if stage.lease is not None and stage.status is StageStatus.RUNNING:
        _lose(run, stage, stage.lease, ctx)


def time_out_turn(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """End only the turn. The stage's deadline then fires and stops the workflow, so that its code can compensate."""
    transitions.record_attempt(run, stage, AttemptOutcome.TIMED_OUT, ctx)
    stage.lease = None
    transitions.requeue(run, stage, 0, ctx)


def stall(run: Run, stage: Stage, why: str, ctx: DecisionContext, details_json: str = "") -> None:
    """Mark a workflow STALLED because a worker could not run its code, and offer it again after a growing delay."""
    workflow = stage.workflow
    assert workflow is not None
    error = failures.stored(Failure(code=ErrorCode.WORKFLOW_STALLED, message=why, details_json=details_json))
    if stage.lease is not None:
        transitions.record_attempt(run, stage, AttemptOutcome.STALLED, ctx, error)
        routing.note_misfit(workflow)
    stage.lease = None
    failures.set_error(run, stage, error, ctx)

    if not workflow.stalls or workflow.stalled_at is None:
        workflow.stalled_at = ctx.now
    workflow.stalls += 1
    delay = min(2.0 ** min(workflow.stalls - 1, 10), _LONGEST_STALL_SECONDS) * ctx.random.uniform(0.8, 1)
    transitions.move(run, stage, StageStatus.STALLED, ctx, due_at=ctx.now + delay)


def offer_again(run: Run, stage: Stage, ctx: DecisionContext, *, to_misfits: bool) -> None:
    """Make a STALLED or READY stage READY on its first route, which `to_misfits` opens to every worker's code."""
    if to_misfits and stage.workflow is not None:
        stage.workflow.misfits = ()
    transitions.move(run, stage, StageStatus.READY, ctx)
    progress.advance(run, [stage], ctx)


def fail_for_gone_worker(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Fail a READY stage that waits in the own queue of a worker which is gone. A retry could not help it."""
    message = f"the worker that has the queue {stage.queue!r} has been gone for a lease period"
    failure = Failure(code=ErrorCode.WORKER_GONE, message=message, retryable=False)
    progress.fail(run, stage, failures.stored(failure), ctx)


def fail(
    run: Run,
    stage: Stage,
    failure: Failure,
    ctx: DecisionContext,
    outcome: AttemptOutcome = AttemptOutcome.FAILED,
) -> None:
    """End the leased attempt with a failure. Schedule a retry, or else fail the stage."""
    retry = retry_for(run, stage, failure, ctx)
    error = failures.stored(failure)
    transitions.record_attempt(run, stage, outcome, ctx, error)
    stage.lease = None

    if retry is None:
        progress.fail(run, stage, error, ctx)
    else:
        failures.set_error(run, stage, error, ctx)
        streams.withdraw_unsaved(run, stage, ctx)
        transitions.requeue(run, stage, use_retry(stage, retry, failure, ctx), ctx)


def use_retry(stage: Stage, retry: pipeline_pb2.Retry, failure: Failure, ctx: DecisionContext) -> float:
    """Count one more retry of the stage, and return the delay before it."""
    state = HandlerKind.of(stage)
    state.retry_count += 1
    state.retries_in_a_row += 1
    state.max_retries = failures.max_retries(retry)
    return failures.retry_delay(retry, state.retries_in_a_row, failure, ctx.random)


def retry_for(run: Run, stage: Stage, failure: Failure, ctx: DecisionContext) -> pipeline_pb2.Retry | None:
    """Return the retry option under which the leased stage runs again after this failure, or None if it does not."""
    assert stage.lease is not None
    if stage.stop_reason is not None:
        return None

    retry = ctx.policies.effective(run, stage).retry or stage.lease.retry
    if retry is None or not failures.allows(
        retry, failures.describe(failure), HandlerKind.of(stage).retries_in_a_row
    ):
        return None
    return retry


def grace_ends_at(run: Run, lease: Lease, ctx: DecisionContext) -> float:
    """Return the end of the grace period in which the lease can neither expire nor time out, or 0 if it has none.

    A worker cannot renew a lease while the server is down or a large operation has marked the run busy. It therefore
    gets one whole lease period afterwards.
    """
    ends_at = ctx.awake_since + ctx.lease_seconds if lease.started_at < ctx.awake_since else 0
    if lease.started_at < run.busy_until:
        # The grace period is capped, so that a dead worker's leases expire even in a run that is marked busy again and
        # again.
        latest = lease.expires_at + _LONGEST_BUSY_GRACE_SECONDS
        ends_at = max(ends_at, min(min(run.busy_until, ctx.now) + ctx.lease_seconds, latest))
    return ends_at


def _time_out(run: Run, stage: Stage, lease: Lease, ctx: DecisionContext) -> None:
    if stage.workflow is not None:
        time_out_turn(run, stage, ctx)
        return

    concurrency_slots.retain(run, stage, ctx)
    # The stage has the `Poll` option, and the timeout of the whole poll has passed. So the stage fails without a retry.
    if stage.deadline is not None and stage.deadline <= ctx.now + _SHORTEST_TIMEOUT:
        error = failures.stored(HandlerKind.of(stage).wake(stage))
        transitions.record_attempt(run, stage, AttemptOutcome.TIMED_OUT, ctx, error)
        stage.lease = None
        progress.fail(run, stage, error, ctx)
        return

    if lease.timeout_at <= lease.deadline:
        message = f"the attempt did not finish within its timeout of {lease.timeout:g} s"
    else:
        message = f"the attempt saved no progress for {lease.progress_timeout:g} s"
    fail(run, stage, Failure(code=ErrorCode.TIMEOUT, message=message), ctx, AttemptOutcome.TIMED_OUT)


def _lose(run: Run, stage: Stage, lease: Lease, ctx: DecisionContext) -> None:
    """Record that the lease has expired. Requeue the stage, or fail the attempt if it has lost too many leases."""
    state = HandlerKind.of(stage)
    state.loss_count += 1
    failure = _loss(lease.worker_id, state.loss_count)
    if (workflow := stage.workflow) is not None and lease.allows_local_steps:
        entry_count = max(lease.local_steps_from, workflow.consumed)
        workflow.lost_turn = LostTurn(stage.attempt_count, lease.worker_id, entry_count)

    if state.loss_count >= failures.MAX_LEASE_LOSSES:
        fail(run, stage, failure, ctx, AttemptOutcome.LEASE_LOST)
        return

    # The stage keeps the expired lease, so that a late result still counts until a new lease replaces it.
    error = failures.stored(failure)
    transitions.record_attempt(run, stage, AttemptOutcome.LEASE_LOST, ctx, error)
    delay = failures.loss_delay(state.loss_count, ctx.lease_seconds, ctx.random)
    transitions.requeue(run, stage, delay, ctx)


def _loss(worker_id: str, count: int) -> Failure:
    return Failure(
        code=ErrorCode.LEASE_LOST, message=f"worker {worker_id!r} stopped renewing the lease (loss {count})"
    )
