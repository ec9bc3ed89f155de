"""Starts a successor for a run that has completed without reading the signals that were sent with starts.

The sender of such a signal asked for a run to read it, whether or not one was open. So a run that happens to complete
just then must not take the signal with it.

If the signal is a webhook's delivery, the successor is the run that the delivery would have started had it come a
moment later. Its input is the delivery, since with the first run's input it would do that run's work again.
"""

from itertools import takewhile
from operator import attrgetter

from perdure.v1.pipeline_pb2 import Pipeline
from perdure_server.core import webhooks
from perdure_server.core.changes import Inheritance
from perdure_server.core.coordination import definitions
from perdure_server.core.coordination.store import CoordinationStore
from perdure_server.core.costs import LINE_COST
from perdure_server.core.decision import DecisionContext
from perdure_server.core.kinds.signal_wait import mark_unread
from perdure_server.core.model.admission import Admission
from perdure_server.core.model.run import Run
from perdure_server.core.model.unread_signals import Signal
from perdure_server.core.payloads import Payload
from perdure_server.core.runs import starting


def keep_definition(run: Run, pipeline: Pipeline, ctx: DecisionContext) -> None:
    """Store the pipeline with which the run's successor would start, unless the run has one."""
    assert run.admission is not None
    if not run.admission.has_definition:
        plain = Pipeline()
        plain.CopyFrom(pipeline)
        for option in ("if_open", "signal", "debounce", "delay_seconds"):
            plain.ClearField(option)
        definitions.store(run, 0, plain, ctx)
        run.admission.has_definition = True


def note_delivery(run: Run, signal_name: str, webhook: str, *, is_input: bool) -> None:
    """Record that a webhook has sent the run a signal. If that is also the run's input, it may stay unread.

    Unlike a client's start, a delivery needs no stored definition.
    """
    assert run.admission is not None
    run.admission.webhooks = {**(run.admission.webhooks or {}), signal_name: webhook}
    if is_input:
        run.admission.inherited_signals = 1


def start(run: Run, store: CoordinationStore, ctx: DecisionContext) -> None:
    """Start the run's successor, if it needs one. The successor gets the key when the run gives up its slots."""
    admission = run.admission
    if admission is None or not admission.needs_successor:
        return
    admission.needs_successor = False
    ctx.touch(run)
    if not (signals := _to_pass_on(store.with_stages(run), admission)):
        return

    senders = admission.webhooks or {}
    definition = definitions.read(run, 0, store) if admission.has_definition else None
    # The successor is for the first delivery, or else for the clients' signals that came before any delivery.
    if (first := signals[0]).name in senders:
        delivery = store.payload((run.id, first.number, Payload.SIGNAL.value))
        pipeline, own_count = (
            webhooks.plain_pipeline(senders[first.name], run.name, run.key or "", delivery),
            1,
        )
    else:
        assert definition is not None
        pipeline, own_count = definition, len(list(takewhile(lambda each: each.name not in senders, signals)))
    successor = starting.create(
        starting.prepare(run.app, pipeline, ctx, run.traceparent, run.tracestate), ctx
    )
    if definition is not None:
        keep_definition(successor, definition, ctx)
    ctx.changes.inherited_masks.append(Inheritance(successor.id, run.id))
    if run.has_key_slot:
        # Its own follow-up would put it at the back of the queue.
        successor.follow_up_at = None
        del ctx.changes.follow_ups[successor.id]

    for signal in signals:
        _move(signal, run, successor, ctx)
    assert successor.admission is not None
    successor.admission.inherited_signals = own_count
    successor.admission.webhooks, admission.successor = admission.webhooks, successor.id


def _to_pass_on(run: Run, admission: Admission) -> list[Signal]:
    """Return the unread signals that were sent with starts, in order.

    A successor that has read none of the signals that it began with keeps those, or there would be no end of
    successors.
    """
    signals = sorted((each for each in run.unread if each.came_with_start), key=attrgetter("number"))
    newer = [each for each in signals if each.number > admission.inherited_signals]
    return newer if len(signals) - len(newer) == admission.inherited_signals else signals


def _move(signal: Signal, run: Run, successor: Run, ctx: DecisionContext) -> None:
    run.unread.take(signal.number)
    run.unread_count -= 1
    spent = ctx.changes.signals.setdefault((run.id, signal.number), signal)
    spent.unread, spent.spent_at = False, ctx.now
    ctx.changes.dropped_signals[run.id, signal.number] = signal.size

    successor.signal_count += 1
    moved = Signal(successor.signal_count, signal.name, signal.size, sent_at=ctx.now, came_with_start=True)
    successor.unread.add(mark_unread(successor, moved, ctx))
    kind = Payload.SIGNAL.value
    ctx.copy((run.id, signal.number, kind), (successor.id, moved.number, kind), signal.size)
    ctx.spend(2 * LINE_COST)
