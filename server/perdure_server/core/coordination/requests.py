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
from perdure_server.core.graph import cancelling, progress
from perdure_server.core.kinds.run_request import RunRequestKind
from perdure_server.core.model import idempotency
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.payloads import Payload
from perdure_server.core.runs import control
from perdure_server.core.waits import signal_delivery
from perdure_server.core.workflows import inherited_labels


def due(run: Run) -> list[Stage]:
    """Return the steps whose requests are yet to be sent or withdrawn, in the order in which the code made them."""
    run.due_requests = {position for position in run.due_requests if _is_due(run.stages.get(position))}
    return list(run.at(sorted(run.due_requests)))


def follow_up(run: Run, position: int, store: CoordinationStore, ctx: DecisionContext) -> None:
    """Send or withdraw the request of the step at this position, if that is still to be done."""
    stage = run.stages.get(position)
    if stage is not None and _is_due(stage):
        (_withdraw if RunRequestKind.of(stage).was_sent else _send)(run, stage, store, ctx)


def _send(run: Run, stage: Stage, store: CoordinationStore, ctx: DecisionContext) -> None:
    outcome: watches.Outcome | None
    try:
        outcome = _Sender(run, stage, store, ctx).send(stage.definition().run_request)
    except PerdureError as refusal:
        outcome = watches.error_of(refusal)
    # A request to the step's own run may have cancelled the step.
    if outcome is not None and not stage.status.is_terminal:
        watches.end(run, stage, outcome, ctx)


def _withdraw(run: Run, stage: Stage, store: CoordinationStore, ctx: DecisionContext) -> None:
    """Cancel the step of a workflow that is being stopped, together with its entity's call, if that has not begun.

    Otherwise the step goes on waiting. A method that has begun may have had effects, and a call with an id of the
    code's choosing may be another caller's too.
    """
    kind, owner = RunRequestKind.of(stage), run.parent_of(stage)
    assert stage.step is not None and owner is not None and kind.target_id is not None
    target = store.run(run.app, kind.target_id)
    kind.is_to_withdraw = False
    ctx.touch(run, stage)

    # The code may have shielded the step since, or a rerun may have ended the request to stop.
    is_unwanted = owner.stop_reason is not None and not stage.step.is_protected
    if is_unwanted and target is not None and _may_withdraw(run, target):
        control.cancel(target, ctx)
        kind.reset(run, stage, ctx)
        # If a rerun sends the call again, it needs another id, or it would get the cancelled run.
        stage.completions += 1
        progress.advance(run, cancelling.cancel(run, [stage], ctx), ctx)


def _may_withdraw(caller: Run, call: Run) -> bool:
    is_own = call.entity_call is not None and call.entity_call.caller == caller.id
    return is_own and not call.status.is_terminal and not call.stages[0].attempt_count


def _is_due(stage: Stage | None) -> bool:
    return stage is not None and stage.status is StageStatus.SUSPENDED and RunRequestKind.of(stage).is_due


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
        caller, call.id = "" if call.id else self._run.id, call.id or self._default_id()
        start, store = self._as_start(call), self._store
        assert start.entity_call is not None
        start.entity_call.caller = caller
        queue = store.queue(start.app, start.queue_name or "")
        earlier = store.earlier_start(start.app, start.idempotency_key)
        if earlier is not None:
            self._target(earlier.run_id)
        deadlocks.refuse_cycle(
            self._run, self._stage, earlier.run_id if earlier else queue.holder, store, self._ctx
        )

        target = self._target(self._send_start(start))
        RunRequestKind.of(self._stage).calls_entity = True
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
