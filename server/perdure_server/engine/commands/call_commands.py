"""The commands that send a call to a run or to an entity, and wait for its answer."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from perdure._shared import blob_format
from perdure._shared.errors import NotFound, Unavailable
from perdure.v1 import run_service_pb2 as wire
from perdure.v1.entity_service_pb2 import CallEntityRequest, CallEntityResponse
from perdure_server.core import hints
from perdure_server.core.coordination import entity_calls
from perdure_server.core.model.unread_signals import CallState
from perdure_server.core.payloads import PayloadKey
from perdure_server.core.waits import calls, signal_delivery
from perdure_server.engine.commands.base import Command
from perdure_server.engine.commands.run_commands import AwaitRun, RunState, StartsRun
from perdure_server.engine.coordination.store import Store
from perdure_server.engine.parts import Part
from perdure_server.engine.transaction import Transaction
from perdure_server.engine.waiters import CALL_ANSWERED


class CallOutcome(NamedTuple):
    number: int
    state: CallState
    # The ANSWER payload. None if it is too large for the commit loop to read, so that the caller must read it itself.
    text: str | None = ""


class Call(Command[CallOutcome]):
    """It needs no receipt, since the call's id makes the request safe to repeat."""

    def __init__(self, app: str, request: wire.CallRunRequest) -> None:
        super().__init__(app)
        self._request = request
        self.size = request.ByteSize()
        self.run_ids, self.watched_run = [request.run_id], request.run_id

    def cost(self, txn: Transaction) -> int:
        return self.size

    def decide(self, txn: Transaction) -> None:
        request = self._request
        run, payload = (
            txn.get(self.app, request.run_id),
            hints.attach(request.payload_json, request.payload_hints),
        )
        txn.require_blobs(self.app, blob_format.digests_in_request(request.payload_json.encode()))
        self._number = signal_delivery.send_call(run, request.name, payload, request.id, Store(txn), txn.ctx)
        self.topics = [(CALL_ANSWERED, run.id, self._number)]

    def payload_keys(self, txn: Transaction) -> list[PayloadKey]:
        run = txn.find_read_only(self.app, self.watched_run)
        if run is None:
            self._state = None
        elif run.operation is not None or self._number in run.open_calls:
            self._state = CallState.OPEN
        else:
            self._state = Store(txn).call_state(run.id, self._number)
        return [calls.answer_key(self.watched_run, self._number)] if self._state in calls.WITH_PAYLOAD else []

    def answer(self, txn: Transaction) -> CallOutcome | None:
        _refuse_if_lost(self, txn)
        if self._state is None:
            raise NotFound(f"run {self.watched_run} has been deleted")
        if self._state is CallState.OPEN:
            return None
        if self._state not in calls.WITH_PAYLOAD:
            return CallOutcome(self._number, self._state)
        text = txn.answer_payloads.get(calls.answer_key(self.watched_run, self._number))
        return CallOutcome(self._number, self._state, text)

    def give_up(self) -> CallOutcome:
        return CallOutcome(self._number, CallState.OPEN)


class SendToEntity(StartsRun[CallEntityResponse]):
    """Stores a call of an entity."""

    reply_type = CallEntityResponse

    def __init__(self, app: str, request: CallEntityRequest) -> None:
        input_json = hints.attach(request.input_json, request.input_hints)
        trace = (request.traceparent, request.tracestate)
        super().__init__(request, entity_calls.as_start(app, request.call, input_json, trace))


class CallEntity(Command[tuple[CallEntityResponse, RunState]]):
    """Stores a call of an entity, and waits until its run has ended. One command for both saves a transaction."""

    is_sheddable = True

    def __init__(self, send: SendToEntity) -> None:
        super().__init__(send.app)
        self._send, self.size = send, send.size

    def parts(self) -> Sequence[Part]:
        return (self._send,)

    def begin_wait(self, txn: Transaction) -> None:
        self._started = self._send.answer(txn)
        self._wait = AwaitRun(self.app, self._started.run_id, with_output=True)
        self.topics, self.watched_run = self._wait.topics, self._wait.watched_run
        txn.peek([self.watched_run])

    def payload_keys(self, txn: Transaction) -> Iterable[PayloadKey]:
        return self._wait.payload_keys(txn)

    def answer(self, txn: Transaction) -> tuple[CallEntityResponse, RunState] | None:
        _refuse_if_lost(self._send, txn)
        state = self._wait.answer(txn)
        return state and (self._started, state)

    def give_up(self) -> tuple[CallEntityResponse, RunState]:
        return self._started, self._wait.give_up()


def _refuse_if_lost(call: Part, txn: Transaction) -> None:
    """Have the caller send the call again, if the database may have lost it and given its number to another."""
    if call.may_be_lost(txn):
        raise Unavailable("the server's database was away while the call was waiting")
