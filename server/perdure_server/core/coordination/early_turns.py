"""Lets a worker run an entity's waiting calls ahead of their turn, so that a busy key needs no commit for each call.

A method that ends without asking for a step has had no effect, and its result depends only on its first history entry.
So the task of one call also describes the calls that wait behind it, and the worker may run those too, each on the
state that the one before has left. Nothing is leased or stored for them. When such a call's turn comes, its early
result counts if the call then has the very state that the worker used. Otherwise the call is dispatched as usual.
"""

import hashlib
from typing import NamedTuple

from perdure._shared import limits, run_requests
from perdure.v1.worker_service_pb2 import EarlyResult, Result
from perdure.v1.workflow_pb2 import WaitingCall
from perdure_server.core import hints
from perdure_server.core.attempts import leases, results
from perdure_server.core.coordination.store import CoordinationStore
from perdure_server.core.decision import DecisionContext
from perdure_server.core.model.admission import QueueKey
from perdure_server.core.model.lease import Lease
from perdure_server.core.model.run import Run
from perdure_server.core.payloads import Payload
from perdure_server.core.runs.fingerprints import digest
from perdure_server.core.workflows import history


class EarlyTurn(NamedTuple):
    """A result that a worker has reported for a waiting call, and what it had from the turn of the call ahead."""

    reported: EarlyResult
    queue_key: QueueKey
    lease: Lease
    rules: int
    started_at: float


def reported_with(result: Result, leader: Run, lease: Lease) -> dict[str, EarlyTurn]:
    """Return, by run, the early turns that came with the result of a call which has ended at once."""
    workflow = leader.stages[0].workflow
    assert workflow is not None
    return {
        each.run_id: EarlyTurn(each, queue_key_of(leader), lease, workflow.rules, workflow.started_at)
        for each in result.early_results[: limits.EARLY_CALLS]
        if each.run_id.isalnum() and each.ByteSize() <= limits.EARLY_RESULT_BYTES
    }


def queue_key_of(run: Run) -> QueueKey:
    return (run.app, run.key_queue or "")


def has_ended_at_once(run: Run) -> bool:
    """Return whether the run is a call of an entity that has ended in its first turn."""
    return run.entity_call is not None and run.status.is_terminal and is_in_first_turn(run)


def is_in_first_turn(run: Run) -> bool:
    stage = run.stages.get(0)
    return (
        stage is not None and stage.attempt_count == 1 and stage.workflow is not None and run.stage_count == 1
    )


def can_run_early(run: Run, ctx: DecisionContext) -> bool:
    """Return whether `describe` tells all that the run's first turn would, and nothing but its key holds it back."""
    call, stage = run.entity_call, run.stages.get(0)
    return (
        call is not None
        and stage is not None
        and not (stage.attempt_count or stage.workflow or run.label_changes)
        and not (call.deletes or run.paused or run.context_size or run.traceparent)
        and not (ctx.policies and ctx.policies.effective(run, stage, is_workflow=True).limiters)
    )


def describe(run: Run, input_json: str, lease: Lease) -> WaitingCall:
    assert run.entity_call is not None
    return WaitingCall(
        run_id=run.id,
        method=run.entity_call.method,
        method_exists=run.entity_call.method_exists,
        input_json=input_json,
        input_hints=hints.of(input_json),
        labels=run.labels,
        seed=_seed(run, lease),
    )


def apply(run: Run, early: EarlyTurn, store: CoordinationStore, ctx: DecisionContext) -> None:
    """Take the early result as the first turn of a call that has just begun, if the result still holds."""
    result, stage = early.reported.result, run.stages[0]
    if not (
        can_run_early(run, ctx)
        and stage.queued_at is not None
        and queue_key_of(run) == early.queue_key
        and run_requests.ends_call(result)
        and not result.HasField("local_step")
        and early.reported.state_digest == _state_digest(run, store)
    ):
        return

    # The history must begin as the worker was told, so that a replay gives the same result.
    history.begin(run, stage, early.rules, _seed(run, early.lease), early.started_at, ctx)
    token = leases.grant(run, stage, early.lease.worker_id, leases.Offer(workflow=True), ctx)
    results.report(run, token, result, digest(result), ctx)


def _state_digest(run: Run, store: CoordinationStore) -> str:
    assert run.entity_call is not None
    state = store.payload((run.id, 0, Payload.STATE.value)) if run.entity_call.state_size else ""
    return run_requests.state_digest(state, hints.of(state))


def _seed(run: Run, lease: Lease) -> str:
    return hashlib.sha256(f"{lease.nonce} {run.id}".encode()).hexdigest()[:32]
