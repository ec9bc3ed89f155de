"""Accepts a signal or a call that was sent to a run, and gives it to a waiting stage or buffers it."""

from perdure._shared import limits, validation
from perdure._shared.enums import SignalResult
from perdure._shared.errors import Conflict
from perdure_server.core import hints
from perdure_server.core.coordination.store import CoordinationStore
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import progress
from perdure_server.core.kinds import signal_wait
from perdure_server.core.kinds.signal_wait import SignalWaitKind
from perdure_server.core.model.run import Run
from perdure_server.core.model.unread_signals import CallState, Signal
from perdure_server.core.payloads import Payload
from perdure_server.core.runs import timers


def send_signal(
    run: Run, name: str, payload_json: str, signal_id: str, store: CoordinationStore, ctx: DecisionContext
) -> SignalResult:
    """Deliver a signal, unless the run has had one with this name and id."""
    validation.check_name(name, "the signal's name")
    validation.check_text(signal_id, "id")
    if signal_id and store.signal_with_id(run, name, signal_id):
        return SignalResult.DUPLICATE
    result = deliver(run, name, payload_json, signal_id, ctx)
    store.note_signal(run, name, signal_id)
    return result


def send_call(
    run: Run, name: str, payload_json: str, call_id: str, store: CoordinationStore, ctx: DecisionContext
) -> int:
    """Deliver a call, unless the run has had one with this name and id. Return the call's number."""
    validation.check_name(name, "the call's name")
    validation.check_name(call_id, "id")
    if number := store.signal_with_id(run, name, call_id):
        if store.call_state(run.id, number) is None:
            raise Conflict(f"id {call_id!r} was already used for a signal {name!r}, which gets no answer")
        return number
    if run.open_call_count >= limits.UNANSWERED_CALLS:
        raise Conflict(f"run {run.id} already has {run.open_call_count} unanswered calls, which is the limit")
    deliver(run, name, payload_json, call_id, ctx, is_call=True)
    store.note_signal(run, name, call_id)
    return run.signal_count


def time_out_waits(run: Run, name: str, ctx: DecisionContext) -> None:
    """End the waits for this name whose timeouts have passed. They win over a signal, even if no timer has fired."""
    while (stage := run.first_waiting_for(name)) and stage.due_at is not None and stage.due_at <= ctx.now:
        timers.wake(run, stage, ctx)


def deliver(
    run: Run,
    name: str,
    payload_json: str,
    signal_id: str,
    ctx: DecisionContext,
    *,
    is_call: bool = False,
    came_with_start: bool = False,
) -> SignalResult:
    """Give a signal to the first stage that waits for it, or keep it unread. The caller has ruled out duplicates."""
    payload_json = payload_json or "null"
    size = hints.check(payload_json, "payload")
    time_out_waits(run, name, ctx)
    run.require_open(f"it takes no more {'calls' if is_call else 'signals'}")

    # Signals whose payloads a workflow could not read stay unread for ever. They don't count toward the limit, or one
    # faulty sender could block all others.
    stage = run.first_waiting_for(name)
    if stage is None and len(run.unread) >= limits.UNREAD_SIGNALS:
        raise Conflict(f"run {run.id} already holds {run.unread_count} unread signals, which is the limit")

    run.signal_count += 1
    signal = Signal(run.signal_count, name, size, signal_id or None, ctx.now, came_with_start=came_with_start)
    ctx.store((run.id, signal.number, Payload.SIGNAL.value), payload_json)
    run.unread.add(signal_wait.mark_unread(run, signal, ctx))
    if is_call:
        signal.call = CallState.OPEN.value
        run.open_calls.add(signal.number)
        run.open_call_count += 1
    if stage is None:
        return SignalResult.BUFFERED

    SignalWaitKind.of(stage).complete(run, stage, ctx)
    progress.advance(run, [stage], ctx)
    return SignalResult.DELIVERED
