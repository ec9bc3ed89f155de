"""Ends the steps that wait for another run's end, or for its answer to a call.

Each such step has a *watch*, a row that the other run's follow-up finds. The step gets its outcome in the transaction
that deletes the watch.
"""

from perdure._shared.enums import ErrorCode, RunStatus
from perdure._shared.errors import InvalidRequest, NotFound, PerdureError
from perdure.v1 import run_pb2
from perdure.v1.worker_service_pb2 import Failure
from perdure_server.core.attempts import failures
from perdure_server.core.changes import Inheritance, Watch
from perdure_server.core.coordination.store import CoordinationStore, NotYet
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import progress
from perdure_server.core.kinds.run_request import RunRequestKind
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.model.unread_signals import CallState
from perdure_server.core.payloads import Payload
from perdure_server.core.waits import calls

# An output, or the error with which a step fails.
Outcome = str | run_pb2.Error


def await_outcome(
    run: Run, stage: Stage, target: Run, number: int, store: CoordinationStore, ctx: DecisionContext
) -> None:
    """Make the step wait for the answer to the target's call with this number, or for its end if that is 0."""
    if (outcome := _outcome(target, number, store)) is not None:
        _end_from(run, stage, target, outcome, ctx)
        return

    kind = RunRequestKind.of(stage)
    kind.target_id, kind.number, target.is_watched = target.id, number, True
    kind.index(run, stage)
    ctx.set_watch(Watch(target.id, number, run.id, stage.position), exists=True)
    ctx.touch(run, stage)
    ctx.touch(target)


def relay(target: Run, store: CoordinationStore, ctx: DecisionContext) -> None:
    """End the steps that wait for what the run has done. Raise `NotYet` if some are left for a later transaction."""
    has_ended, is_done = target.status.is_terminal, True
    for watch in store.watches(target, None if has_ended else target.unrelayed_calls):
        store.check_budget()
        # One locked run must not keep the other runs waiting.
        try:
            _relay_one(watch, target, store, ctx)
        except NotYet:
            is_done = False
    if not is_done:
        raise NotYet

    target.is_watched, target.unrelayed_calls = not has_ended, ()
    ctx.touch(target)


def end(run: Run, stage: Stage, outcome: Outcome, ctx: DecisionContext) -> None:
    if isinstance(outcome, str):
        progress.complete(run, stage, outcome, ctx)
    else:
        # The request has had its answer. If a retry or a rerun sends it again, it needs another id to get another one.
        stage.completions += 1
        progress.fail(run, stage, outcome.SerializeToString(), ctx)


def error_of(refusal: PerdureError) -> run_pb2.Error:
    """Return the error of a step whose request was refused."""
    if isinstance(refusal, InvalidRequest):
        error, kind = failures.describe(failures.from_refusal(refusal)), run_pb2.REQUEST_ERROR_INVALID_REQUEST
    else:
        error = failures.describe(Failure(code=ErrorCode.INVALID_STATE, message=str(refusal)))
        kind = (
            run_pb2.REQUEST_ERROR_NOT_FOUND
            if isinstance(refusal, NotFound)
            else run_pb2.REQUEST_ERROR_CONFLICT
        )
    error.request_error = kind
    return error


def _relay_one(watch: Watch, target: Run, store: CoordinationStore, ctx: DecisionContext) -> None:
    run = store.run(target.app, watch.run_id)
    stage = run.stages.get(watch.position) if run is not None else None
    ctx.set_watch(watch, exists=False)
    if run is None or stage is None or RunRequestKind.of(stage).watch(run, stage) != watch:
        return
    outcome = _outcome(target, watch.number, store)
    assert outcome is not None
    _end_from(run, stage, target, outcome, ctx)


def _end_from(run: Run, stage: Stage, target: Run, outcome: Outcome, ctx: DecisionContext) -> None:
    ctx.changes.inherited_masks.append(Inheritance(run.id, target.id))
    end(run, stage, outcome, ctx)


def _outcome(target: Run, number: int, store: CoordinationStore) -> Outcome | None:
    """Return the answer to the call with this number, or the run's result if that is 0. None means not yet."""
    if number:
        return _answer(target, number, store)
    if not target.status.is_terminal:
        return None
    if target.status is RunStatus.COMPLETED:
        return store.payload((target.id, target.result_position, Payload.OUTPUT.value))

    if target.status is RunStatus.FAILED:
        stage_name, error = store.failure(target)
        error.request_error, error.stage = run_pb2.REQUEST_ERROR_RUN_FAILED, stage_name
    else:
        error = failures.describe(
            Failure(code=ErrorCode.INVALID_STATE, message=f"run {target.id} was cancelled")
        )
        error.request_error = run_pb2.REQUEST_ERROR_RUN_CANCELLED
    error.run_id = target.id
    return error


def _answer(target: Run, number: int, store: CoordinationStore) -> Outcome | None:
    state = CallState.OPEN if number in target.open_calls else store.call_state(target.id, number)
    if state is CallState.OPEN:
        return None
    text = store.payload(calls.answer_key(target.id, number)) if state in calls.WITH_PAYLOAD else ""
    try:
        return calls.read(target.id, state or CallState.RUN_ENDED, text)
    except PerdureError as refusal:
        return error_of(refusal)
