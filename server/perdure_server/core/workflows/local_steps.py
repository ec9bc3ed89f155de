"""Stores a local step: one that a workflow's worker began itself, during a turn, and reports afterwards.

A dispatched step takes two exchanges and two commits, one for the turn that asks for it and one for its result. A local
step takes one of each, and the worker keeps the workflow's lease. It has no rules of its own: it is added as any step
is, leased to the worker that has begun it, and its result is applied as any result is. So a step that is slow, fails or
appends stages simply stays open when the turn ends. Only a step that has simply returned an output skips the lease.

The worker also feeds the step's output to the code without waiting for the server, and sends what the code did next.
That counts only if the server puts the same entry next in the history.

If the turn's lease is lost, a step may have begun that nobody has reported. The next turn therefore gets no later
entries and no local steps, so that the code asks for that same step, which is then stored with one lost attempt.
"""

from perdure._shared import validation
from perdure._shared.enums import StageStatus
from perdure._shared.errors import InvalidRequest
from perdure.v1.worker_service_pb2 import LocalStep
from perdure.v1.workflow_pb2 import STEP_KIND_HANDLER
from perdure_server.core import hints
from perdure_server.core.attempts import heartbeat_data, leases
from perdure_server.core.attempts.tokens import Token
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import cancelling, progress, specs
from perdure_server.core.model.lease import Lease
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.model.workflow import CancelState, Workflow
from perdure_server.core.workflows import history, local_terms, steps, turns

_NO_DEFAULTS = leases.Offer()
_RETRY_ONLY = frozenset({"retry"})
# How far a worker's time for an entry may be ahead of this server's clock, since another server may have set it.
_CLOCK_SLACK_SECONDS = 1


def turn_of(stage: Stage) -> tuple[Workflow, Lease]:
    """Return the stage's history and lease, or raise `InvalidRequest` if that lease allows no local steps."""
    if stage.workflow is None or stage.lease is None or not stage.lease.allows_local_steps:
        raise InvalidRequest("the lease allows no local step")
    return stage.workflow, stage.lease


def add(run: Run, stage: Stage, local: LocalStep, ctx: DecisionContext) -> Token | None:
    """Add the step. Return the lease of its attempt, unless that attempt has succeeded already or can't count."""
    (workflow, turn), consumed = turn_of(stage), local.consumed
    if (number := len(stage.children) + 1) != local.number:
        raise InvalidRequest(f"the local step must have the number {number}, not {local.number}")
    if not (consumed and workflow.consumed <= consumed <= workflow.entry_count):
        raise InvalidRequest(
            f"consumed must be from {workflow.consumed} to {workflow.entry_count}, not {consumed}"
        )

    offer, new = _offer_of(local), local.step
    (planned,) = steps.plan(run, stage, (new,), consumed)
    if planned.kind.step_kind != STEP_KIND_HANDLER:
        raise InvalidRequest("only a call of a handler can be a local step")
    # An operator's rerun can let another stage take the name that the handler was told.
    is_misnamed = (name := local.name) in run.by_name
    if name and not is_misnamed:
        validation.check_name(name, "name")
        if name.partition("#")[0] != planned.spec.name:
            raise InvalidRequest(
                "a local step's name must be the name in its definition, with or without a suffix"
            )
        planned.name = name

    turns.note_progress(stage, workflow)
    workflow.consumed, workflow.lost_turn = consumed, None
    workflow.is_idle = consumed == workflow.entry_count
    (child,) = progress.add(run, (planned,), stage, ctx)
    ctx.touch(run, stage)
    if workflow.stopping_steps is not None:
        workflow.stopping_steps.append(child.position)

    # The comparison is false for NaN.
    seconds = local.seconds
    started_at = max(ctx.now - seconds, turn.started_at) if seconds > 0 else ctx.now
    child.created_at = child.began_at = started_at
    # A request to stop that came while the step was running would have cancelled it.
    is_cancelled = workflow.cancel_state is CancelState.REQUESTED and child.is_ended_by_stop
    token = None
    if is_misnamed:
        leases.record_lost_attempt(run, child, turn.worker_id, started_at, ctx)
        progress.advance(run, [child], ctx)
    elif (
        not is_cancelled
        and _has_no_time_limit(run, child, planned.spec, offer, ctx)
        and (output := _plain_output(local))
    ):
        leases.record_success_under(run, child, turn, started_at, ctx)
        progress.complete(run, child, output, ctx)
    else:
        token = leases.grant_to_local_step(run, child, turn, offer, started_at, ctx)
        # The log lines are kept even if the attempt turns out to be cancelled or timed out.
        heartbeat_data.save_logs(run, child, local.result.notes, ctx)

    if is_cancelled:
        progress.advance(run, cancelling.cancel(run, [child], ctx), ctx)
    return token


def _has_no_time_limit(
    run: Run, child: Stage, spec: specs.Spec, offer: leases.Offer, ctx: DecisionContext
) -> bool:
    """Return whether no timeout or poll could stand between the step's output and its completion."""
    return (
        _RETRY_ONLY.issuperset(spec.options)
        and _RETRY_ONLY.issuperset(offer.defaults)
        and not (ctx.policies and ctx.policies.effective(run, child).timeout)
    )


def _plain_output(local: LocalStep) -> str | None:
    """Return the step's output, if that is valid and is all that its result has."""
    result = local.result
    if (
        len(result.ListFields()) != 1
        or (success := result.success).append
        or success.HasField("await_approval")
    ):
        return None

    output = hints.attach(success.output_json, success.output_hints)
    try:
        hints.check(output, "output")
    except InvalidRequest:
        return None
    return output


def confirm_entry(run: Run, stage: Stage, local: LocalStep, ctx: DecisionContext) -> bool:
    """Return whether the history's one new entry is the step's output. If so, give that entry the worker's time."""
    workflow, child = stage.workflow, run.stages[stage.children[-1]]
    assert workflow is not None and child.step is not None
    consumed, micros = local.consumed, local.entry_micros
    time = micros / 1e6
    is_confirmed = (
        child.step.entry == workflow.entry_count == consumed + 1
        and child.status is StageStatus.COMPLETED
        and not child.children
        and stage.stop_reason is None
        and not local_terms.is_overdue(stage, ctx)
        and round(history.time_of(run, stage, consumed) * 1e6) <= micros
        and time <= ctx.now + _CLOCK_SLACK_SECONDS
    )
    if is_confirmed:
        history.set_time_of_last(workflow, child.step, time)
    return is_confirmed


def leased_step(run: Run, turn: Token, number: int) -> Token | None:
    """Return the lease that a local step of this turn still has, if any."""
    stage = run.stages.get(turn.position)
    if stage is None or not 0 < number <= len(stage.children):
        return None
    token = Token(run.id, stage.children[number - 1], 1, turn.nonce)
    return token if token.stage_in(run) or token.stopping_in(run) else None


def _offer_of(local: LocalStep) -> leases.Offer:
    if not local.HasField("offer"):
        return _NO_DEFAULTS
    validation.check_attempt_options(local.offer)
    return leases.Offer(leases.Offer.of(local.offer).defaults)
