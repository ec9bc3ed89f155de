"""Decides what a start does: create a run, use one that exists, or be refused. See `IfOpen` in pipeline.proto."""

from collections.abc import Mapping
from copy import copy
from typing import NamedTuple

from perdure._shared import limits, truncation
from perdure._shared.enums import RunStatus
from perdure._shared.errors import AlreadyExists, Conflict
from perdure.v1 import pipeline_pb2
from perdure.v1.pipeline_pb2 import IF_OPEN_FAIL, IF_OPEN_QUEUE, IF_OPEN_REPLACE, IF_OPEN_USE
from perdure_server.core import hints
from perdure_server.core.coordination import admission, debounce, successors
from perdure_server.core.coordination.store import CoordinationStore, EarlierStart, NotYet, existing_run
from perdure_server.core.decision import DecisionContext
from perdure_server.core.model.admission import AdmissionQueue, queue_of_delayed, queue_of_key
from perdure_server.core.model.entity import EntityCall
from perdure_server.core.model.run import Run
from perdure_server.core.runs import run_context, starting
from perdure_server.core.runs.fingerprints import fingerprint
from perdure_server.core.runs.starting import PreparedRun
from perdure_server.core.waits import signal_delivery
from perdure_server.core.workflows import inherited_labels


class Start(NamedTuple):
    """A request to start a run, from a client or from a workflow's step."""

    app: str
    pipeline: pipeline_pb2.Pipeline
    idempotency_key: str = ""
    traceparent: str = ""
    tracestate: str = ""
    entity_call: EntityCall | None = None
    # The labels of the run that sends the request. They are no part of it, so another sender can repeat it.
    sender_labels: Mapping[str, str] | None = None
    # The name of the webhook, if the start is a delivery.
    webhook: str = ""

    @property
    def queue_name(self) -> str | None:
        return queue_of_key(self.pipeline.name, self.pipeline.key) if self.pipeline.key else None

    @property
    def if_open(self) -> int:
        if self.pipeline.HasField("debounce"):
            return IF_OPEN_QUEUE
        return self.pipeline.if_open or (IF_OPEN_USE if self.pipeline.HasField("signal") else IF_OPEN_FAIL)

    @property
    def joins_when_due(self) -> bool:
        return self.if_open == IF_OPEN_QUEUE and self.pipeline.delay_seconds > 0

    @property
    def delayed_queue_name(self) -> str | None:
        """The name of the queue of the key's delayed runs, if the start may need that queue."""
        name = self.queue_name
        return (
            queue_of_delayed(name)
            if name and (self.joins_when_due or self.if_open != IF_OPEN_QUEUE)
            else None
        )


class Started(NamedTuple):
    run_id: str
    existed: bool


def start(request: Start, store: CoordinationStore, ctx: DecisionContext) -> Started:
    app, pipeline, idempotency_key = request[:3]
    # The key is locked before the idempotency key is read, so that two servers can't both act on one request.
    queue = store.queue(app, name) if (name := request.queue_name) else None
    hashed = fingerprint(pipeline) if idempotency_key else ""
    if idempotency_key and (earlier := store.earlier_start(app, idempotency_key)):
        if earlier.fingerprint != hashed:
            what = "the call's id" if request.entity_call else f"idempotency_key {idempotency_key!r}"
            raise AlreadyExists(
                f"{what} belongs to run {earlier.run_id}, which was started with a different request"
            )
        return Started(earlier.run_id, existed=True)

    if request.sender_labels:
        pipeline = inherited_labels.added_to(pipeline, request.sender_labels)
        request = request._replace(pipeline=pipeline)
    prepared = starting.prepare(app, pipeline, ctx, request.traceparent, request.tracestate)
    if idempotency_key:
        prepared.run.idempotency_key, prepared.run.fingerprint = idempotency_key, hashed
    run = _start_with_key(request, prepared, queue, store, ctx) if queue else starting.create(prepared, ctx)

    if idempotency_key:
        store.note_start(EarlierStart(app, idempotency_key, run.id, hashed), created_run=run is prepared.run)
    return Started(run.id, existed=run is not prepared.run)


def likely_deciding_run_id(request: Start, queue: AdmissionQueue) -> str | None:
    """Return the id of the run that `deciding_run` reads first."""
    if request.pipeline.HasField("debounce"):
        return queue.window
    return queue.holder if request.if_open in (IF_OPEN_FAIL, IF_OPEN_USE) else None


def deciding_run(
    request: Start, queue: AdmissionQueue, store: CoordinationStore, ctx: DecisionContext
) -> Run | None:
    """Return the key's open run that decides what the start does, if there is one.

    This raises `NotYet` if a run that has ended is still in the way. It changes nothing, except to fire due timers.
    """
    run = _current_run(request, queue, store)
    if run is not None and request.pipeline.HasField("signal"):
        signal_delivery.time_out_waits(run, request.pipeline.signal.name, ctx)
        admission.require_followed_up(run)
    return run


def _current_run(request: Start, queue: AdmissionQueue, store: CoordinationStore) -> Run | None:
    if request.pipeline.HasField("debounce"):
        return store.run(queue.app, queue.window) if queue.window else None
    if request.if_open not in (IF_OPEN_FAIL, IF_OPEN_USE):
        return None
    if queue.is_empty:
        return _first_staying(store.queue(queue.app, queue_of_delayed(queue.name)), store)
    if queue.holder is None:
        raise NotYet

    run = existing_run(store, queue.app, queue.holder)
    admission.require_followed_up(run)
    if request.if_open == IF_OPEN_USE and is_being_cancelled(run, queue):
        delayed = store.queue(queue.app, queue_of_delayed(queue.name))
        following = _first_staying(queue, store) or _first_staying(delayed, store)
        return following or (None if request.pipeline.HasField("signal") else run)
    return run


def _first_staying(queue: AdmissionQueue, store: CoordinationStore) -> Run | None:
    """Return the first run that waits in the queue, and that is neither replaced nor being cancelled."""
    ticket = queue.replaced_to
    while run := store.first_waiting(queue, ticket):
        admission.require_followed_up(run)
        if run.status is not RunStatus.CANCELLING:
            return run
        ticket = run.ticket or 0
    return None


def is_being_cancelled(holder: Run, queue: AdmissionQueue) -> bool:
    """Return whether the run that has the key is being cancelled, or is about to be since a start has replaced it."""
    return holder.status is RunStatus.CANCELLING or queue.holder_ticket <= queue.replaced_to


def _start_with_key(
    request: Start,
    prepared: PreparedRun,
    queue: AdmissionQueue,
    store: CoordinationStore,
    ctx: DecisionContext,
) -> Run:
    pipeline, signal = request.pipeline, request.pipeline.signal
    payload = hints.attach(signal.payload_json, signal.payload_hints)
    if payload:
        hints.check(payload, "the signal's payload")
    run = deciding_run(request, queue, store, ctx)

    if pipeline.HasField("debounce"):
        return _debounce(request, prepared, run, queue, store, ctx)
    if run is None:
        run = _create(request, prepared, queue, store, ctx)
    elif request.if_open == IF_OPEN_FAIL:
        raise Conflict(
            f"{_key_of(pipeline)} has an open run, {run.id}; if_open can use it, queue behind it or replace it"
        )

    if pipeline.HasField("signal"):
        signal_delivery.deliver(run, signal.name, payload, "", ctx, came_with_start=True)
        # A run that was open already ignores the start's secrets, but the signal may contain them.
        run_context.mask_patch(run, prepared.patch, ctx)
        if request.webhook:
            successors.note_delivery(run, signal.name, request.webhook, is_input=run is prepared.run)
        else:
            successors.keep_definition(run, pipeline, ctx)
    return run


def _debounce(
    request: Start,
    prepared: PreparedRun,
    latest: Run | None,
    queue: AdmissionQueue,
    store: CoordinationStore,
    ctx: DecisionContext,
) -> Run:
    """Add the start to the key's latest window if it fits there, and otherwise open the next window."""
    rules = request.pipeline.debounce
    inputs = debounce.take_inputs(prepared, rules)
    is_replaced = (
        latest is not None
        and (queue.holder_ticket if latest.has_key_slot else latest.ticket or 0) <= queue.replaced_to
    )
    if latest is not None and not is_replaced and debounce.fits(latest, prepared, inputs, rules):
        debounce.join(latest, prepared, inputs, rules, store, ctx)
        return latest

    run = _create(request, prepared, queue, store, ctx)
    if latest is not None:
        debounce.mark_full(latest, ctx)
    debounce.open_window(run, inputs, rules, store, ctx)
    queue.window = run.id
    return run


def _create(
    request: Start,
    prepared: PreparedRun,
    queue: AdmissionQueue,
    store: CoordinationStore,
    ctx: DecisionContext,
) -> Run:
    pipeline = request.pipeline
    delayed = store.queue(queue.app, name) if (name := request.delayed_queue_name) else None
    to_join = delayed if delayed is not None and request.joins_when_due else queue
    _require_room(request, to_join)
    if request.entity_call is not None:
        prepared.run.entity_call = copy(request.entity_call)
    run = starting.create(prepared, ctx)
    if not (request.entity_call or request.webhook or pipeline.HasField("debounce")):
        successors.keep_definition(run, pipeline, ctx)

    if request.if_open == IF_OPEN_REPLACE:
        for each in filter(None, (queue, delayed)):
            each.replaced_to = each.last_ticket
    admission.join(run, to_join, store, ctx)
    return run


def _require_room(request: Start, queue: AdmissionQueue) -> None:
    if queue.waiting >= limits.RUNS_BEHIND_KEY and request.if_open != IF_OPEN_REPLACE:
        raise Conflict(
            f"{_key_of(request.pipeline)} already has {queue.waiting} waiting runs, which is the limit"
        )


def _key_of(pipeline: pipeline_pb2.Pipeline) -> str:
    return f"key {truncation.quoted(pipeline.key)} of {truncation.quoted(pipeline.name)}"
