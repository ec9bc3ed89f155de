"""Accepts a signal that was sent to a run, and gives it to a waiting stage or buffers it."""

from perdure._shared import limits
from perdure._shared.enums import SignalResult
from perdure._shared.errors import Conflict
from perdure_server.core import hints
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import progress
from perdure_server.core.kinds import signal_wait
from perdure_server.core.kinds.signal_wait import SignalWaitKind
from perdure_server.core.model.run import Run
from perdure_server.core.model.unread_signals import Signal
from perdure_server.core.payloads import Payload
from perdure_server.core.runs import timers


def deliver(run: Run, name: str, payload_json: str, signal_id: str, ctx: DecisionContext) -> SignalResult:
    """Give a signal to the first stage that waits for it, or keep it unread. The caller has ruled out duplicates."""
    payload_json = payload_json or "null"
    size = hints.check(payload_json, "payload")

    # A timeout that has passed wins over the signal, even if its timer has not fired yet.
    while (stage := run.first_waiting_for(name)) and stage.due_at is not None and stage.due_at <= ctx.now:
        timers.wake(run, stage, ctx)
    run.require_open("it takes no more signals")
    # Signals whose payloads a workflow could not read stay unread for ever. They don't count toward the limit, or one
    # faulty sender could block all others.
    if stage is None and len(run.unread) >= limits.UNREAD_SIGNALS:
        raise Conflict(f"run {run.id} already holds {run.unread_count} unread signals, which is the limit")

    run.signal_count += 1
    ctx.store((run.id, run.signal_count, Payload.SIGNAL.value), payload_json)
    run.unread.add(
        signal_wait.mark_unread(run, Signal(run.signal_count, name, size, signal_id or None, ctx.now), ctx)
    )
    if stage is None:
        return SignalResult.BUFFERED

    SignalWaitKind.of(stage).complete(run, stage, ctx)
    progress.advance(run, [stage], ctx)
    return SignalResult.DELIVERED
