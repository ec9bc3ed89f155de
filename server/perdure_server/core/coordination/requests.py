"""Sends the requests that a workflow's steps make of other runs and of entities. See `RunRequest` in the contract.

A request takes effect in the transaction that records it as sent, so it takes effect exactly once. A retry or a rerun
can make a step that was still waiting send its call again. The call's id then makes it get the first call's answer.
"""

import json

from perdure._shared import truncation
from perdure._shared.enums import StageStatus
from perdure._shared.errors import NotFound, PerdureError
from perdure.v1 import run_request_pb2 as wire
from perdure_server.core.changes import Inheritance, Transfer
from perdure_server.core.coordination import deadlocks, definitions, entity_calls, starts, watches
from perdure_server.core.coordination.store import CoordinationStore
from perdure_server.core.decision import DecisionContext
from perdure_server.core.kinds.run_request import RunRequestKind
from perdure_server.core.model import idempotency
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.payloads import Payload
from perdure_server.core.runs import control
from perdure_server.core.waits import signal_delivery
from perdure_server.core.workflows import inherited_labels


def unsent(run: Run) -> list[Stage]:
    """Return the steps whose requests are yet to be sent, in the order in which the code made them."""
    run.unsent_requests = {
        position for position in run.unsent_requests if _is_unsent(run.stages.get(position))
    }
    return list(run.at(sorted(run.unsent_requests)))


def send(run: Run, position: int, store: CoordinationStore, ctx: DecisionContext) -> None:
    """Send the request of the step at this position, if it is still unsent."""
    stage = run.stages.get(position)
    if stage is None or not _is_unsent(stage):
        return

    outcome: watches.Outcome | None
    try:
        outcome = _Sender(run, stage, store, ctx).send(stage.definition().run_request)
    except PerdureError as refusal:
        outcome = watches.error_of(refusal)
    # A request to the step's own run may have cancelled the step.
    if outcome is not None and not stage.status.is_terminal:
        watches.end(run, stage, outcome, ctx)


def _is_unsent(stage: Stage | None) -> bool:
    return (
        stage is not None and stage.status is StageStatus.SUSPENDED and not RunRequestKind.of(stage).was_sent
    )


class _Sender:
    """Sends one step's request. Each method reads all that could raise `NotYet` before it changes anything."""

    def __init__(self, run: Run, stage: Stage, store: CoordinationStore, ctx: DecisionContext) -> None:
        self._run, self._stage, self._store, self._ctx = run, stage, store, ctx

    def send(self, request: wire.RunRequest) -> str | None:
        """Return the step's output, or None if the step has ended or waits for the other run."""
        match request.WhichOneof("request"):
            case "start":
                return self._start(request.start)
            case "signal":
                return self._signal(request.signal)
            case "cancel":
                return self._cancel(request.cancel)
            case "send_to_entity":
                return json.dumps(self._send_start(self._as_start(request.send_to_entity)))
            case "state_of":
                return self._read_state(request.state_of)
            case "call":
                self._call(request.call)
            case "result_of":
                self._await_result(request.result_of)
            case _:
                self._call_entity(request.call_entity)
        return None

    def _start(self, request: wire.RunRequest.Start) -> str:
        run = self._run
        pipeline = definitions.read(run, self._stage.position, self._store)
        start = starts.Start(run.app, pipeline, request.idempotency_key, run.traceparent, run.tracestate)
        return json.dumps(self._send_start(start))

    def _signal(self, request: wire.RunRequest.Message) -> str:
        target, message = self._target(request.run_id), (request.name, self._input(), request.id)
        result = signal_delivery.send_signal(target, *message, self._store, self._ctx)
        self._note_sent(target.id, *message)
        return json.dumps(result.value)

    def _cancel(self, request: wire.RunRequest.Cancel) -> str:
        control.cancel(self._target(request.run_id), self._ctx, force=request.force)
        self._note_sent()
        return "null"

    def _call(self, request: wire.RunRequest.Message) -> None:
        target = self._target(request.run_id)
        message = (request.name, self._input(), request.id or self._default_id())
        earlier = self._store.signal_with_id(target, request.name, message[2])
        if earlier is None or earlier in target.open_calls:
            deadlocks.refuse_cycle(self._run, self._stage, target.id, self._store, self._ctx, is_call=True)
        number = signal_delivery.send_call(target, *message, self._store, self._ctx)
        self._note_sent(target.id, *message)
        watches.await_outcome(self._run, self._stage, target, number, self._store, self._ctx)

    def _await_result(self, run_id: str) -> None:
        target = self._target(run_id)
        deadlocks.refuse_cycle(self._run, self._stage, target.id, self._store, self._ctx)
        self._note_sent()
        watches.await_outcome(self._run, self._stage, target, 0, self._store, self._ctx)

    def _call_entity(self, call: wire.EntityCall) -> None:
        call.id = call.id or self._default_id()
        start, store = self._as_start(call), self._store
        queue = store.queue(start.app, start.queue_name or "")
        earlier = store.earlier_start(start.app, start.idempotency_key)
        if earlier is not None:
            self._target(earlier.run_id)
        deadlocks.refuse_cycle(
            self._run, self._stage, earlier.run_id if earlier else queue.holder, store, self._ctx
        )

        target = self._target(self._send_start(start))
        watches.await_outcome(self._run, self._stage, target, 0, store, self._ctx)

    def _send_start(self, start: starts.Start) -> str:
        start = start._replace(sender_labels=inherited_labels.of(self._run, self._stage))
        run_id = starts.start(start, self._store, self._ctx).run_id
        self._note_sent(run_id)
        return run_id

    def _read_state(self, entity_id: wire.EntityId) -> str:
        entity = self._store.entity((self._run.app, entity_id.name, entity_id.key))
        self._note_sent()
        if entity is None or not entity.has_state(self._ctx.now):
            return "{}"
        self._ctx.changes.inherited_masks.append(
            Inheritance(self._run.id, entity.state_id, transfer=Transfer.FROM_STATE)
        )
        return self._store.payload(entity.state_key)

    def _as_start(self, call: wire.EntityCall) -> starts.Start:
        run = self._run
        return entity_calls.as_start(run.app, call, self._input(), (run.traceparent, run.tracestate))

    def _target(self, run_id: str) -> Run:
        target = self._store.run(self._run.app, run_id)
        if target is None:
            raise NotFound(f"there is no run {truncation.quoted(run_id)}")
        return target

    def _input(self) -> str:
        key = (self._run.id, self._stage.position, Payload.INPUT.value)
        return self._store.payload(key) if self._stage.input_size else ""

    def _default_id(self) -> str:
        assert self._stage.step is not None
        return f"{idempotency.key_of(self._run, self._stage)}-{self._stage.step.input_digest}"

    def _note_sent(self, recipient_id: str | None = None, *given: str) -> None:
        """Record that the request has taken effect. A run that got a payload must mask this run's secrets."""
        RunRequestKind.of(self._stage).was_sent = True
        self._ctx.touch(self._run, self._stage)
        if recipient_id is not None:
            self._ctx.changes.inherited_masks.append(Inheritance(recipient_id, self._run.id, given))
