"""BatchService: many calls on one stream, each handled as if it had come by itself."""

import asyncio
from collections import deque
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

import grpc

from perdure._shared import limits, truncation
from perdure._shared.errors import InvalidRequest, PerdureError, Unavailable
from perdure._shared.status_codes import details_of, status_of
from perdure.v1.batch_service_pb2 import ExchangeRequest, ExchangeResponse
from perdure_server.rpc import parsing
from perdure_server.rpc.access import Caller, Keyring
from perdure_server.rpc.budget import Claim
from perdure_server.rpc.calls import LARGE_REQUEST_BYTES, Call, Calls, Origin
from perdure_server.rpc.detached import detached

_CALLS_PER_MESSAGE = 10_000
# A message that is within that limit takes far less than this beside its data.
_MOST_OVERHEAD_BYTES = 4 * limits.MIB
# A message this short can't take much memory, whatever it holds.
_SHORT_MESSAGE_BYTES = 64 * limits.KIB
# After this much of a stream's calls, the event loop gets a turn for those of others.
_BYTES_PER_TURN, _LEAST_CALL_BYTES = 64 * limits.KIB, 320
_ANSWER_FRAMING_BYTES = 32
# What an unsent answer takes beside its response or its message.
_ANSWER_BYTES = 512


class _Answer(NamedTuple):
    id: int
    response: bytes
    code: int
    message: str
    # What to release once it has been sent.
    held: tuple[Claim | Call, ...]


class Exchange:
    """One open stream. The task that makes it must also serve it."""

    def __init__(self, context: Any, calls: Calls, keyring: Keyring, caller: Caller, origin: Origin) -> None:
        self._context = context
        self._calls = calls
        self._keyring = keyring
        self._caller = caller
        self._origin = origin._replace(stream=id(self))
        self._running: dict[int, tuple[asyncio.Task[None], Call]] = {}
        # An answer stays here until it has been sent.
        self._answers: deque[_Answer] = deque()
        self._bytes_this_turn = 0
        self._is_receiving = self._has_ended = False
        self._refusal: PerdureError | None = None
        self._serving = asyncio.current_task()
        self._changed, self._sent = asyncio.Event(), asyncio.Event()
        self._reading = detached(self._read())
        self._reading.add_done_callback(lambda _: self._changed.set())

    def finish(self) -> None:
        """Take no more calls, and end once those that were taken are answered."""
        self._reading.cancel()

    def abort(self, refusal: PerdureError) -> None:
        """End at once, even in the middle of a write that the caller does not read."""
        if self._serving and self._refusal is None:
            self._refusal = refusal
            self._serving.cancel()

    async def serve(self) -> None:
        try:
            while self._answers or self._running or not self._reading.done():
                if self._answers:
                    await self._send()
                else:
                    await self._changed.wait()
                    self._changed.clear()
                if self._reading.done() and not self._reading.cancelled():
                    self._reading.result()
        except asyncio.CancelledError:
            if self._refusal is None:
                raise
            raise self._refusal from None
        finally:
            self._has_ended = True
            # gRPC frees a message only by handing it over, so a read is left to end with the stream.
            if not self._is_receiving:
                self._reading.cancel()
            for call_id in list(self._running):
                self._cancel(call_id)
            self._forget(len(self._answers))

    async def _read(self) -> None:
        while (data := await self._receive()) is not None:
            if (size := len(data)) > _SHORT_MESSAGE_BYTES:
                self._calls.arrivals.look(self._origin.peer)
            try:
                with self._claim_message(size):
                    calls, cancelled = await self._unpack(data)
                    del data
                    while calls:
                        await self._start(*calls.popleft())
                for call_id in cancelled:
                    self._cancel(call_id)
            finally:
                # An error's traceback would keep the message in memory until the garbage collector next runs.
                data = None
                self._calls.arrivals.settle(self._origin.peer, size)

    async def _receive(self) -> bytes | None:
        self._is_receiving = True
        data = await self._context.read()
        self._is_receiving = False
        return None if data is grpc.aio.EOF or self._has_ended else data

    def _claim_message(self, size: int) -> AbstractContextManager[object]:
        """A large message is refused before it is unpacked, which takes two more copies of it."""
        if self._refusal is not None:
            raise self._refusal
        if size <= LARGE_REQUEST_BYTES:
            return nullcontext()
        return self._calls.large_messages.take_now(self._caller.flow, 1)

    async def _unpack(self, data: bytes) -> tuple[deque[tuple[int, str, bytes]], list[int]]:
        """The calls and cancellations of a message, as copies, so that each is freed by itself."""
        self._bytes_this_turn = 0
        # A key that has been revoked ends the stream. An outage is for each call to report.
        with suppress(Unavailable):
            await self._keyring.identify(self._origin.digest, self._origin.peer)

        too_many = f"a message on the stream has over {_CALLS_PER_MESSAGE} calls or cancellations; split it"
        if len(data) > _SHORT_MESSAGE_BYTES:
            scan = await parsing.scan(ExchangeRequest, data, _MOST_OVERHEAD_BYTES)
            if scan.overhead > _MOST_OVERHEAD_BYTES:
                raise InvalidRequest(too_many)

        message = parsing.parse(ExchangeRequest, data)
        if max(len(message.calls), len(message.cancelled)) > _CALLS_PER_MESSAGE:
            raise InvalidRequest(too_many)
        return deque((call.id, call.method, call.request) for call in message.calls), list(message.cancelled)

    async def _start(self, call_id: int, method: str, data: bytes) -> None:
        if self._bytes_this_turn > _BYTES_PER_TURN:
            self._bytes_this_turn = 0
            await asyncio.sleep(0)
        self._bytes_this_turn += max(len(data), _LEAST_CALL_BYTES)

        # A caller that does not read its answers is not heard either, so they can't pile up.
        while self._answers and self._calls.unsent.is_over_share(self._caller.flow):
            self._sent.clear()
            await self._sent.wait()

        if call_id in self._running:
            return
        try:
            call = await self._calls.admit(self._caller, self._origin, method, data)
        except PerdureError as error:
            self._refuse(call_id, error)
        else:
            self._running[call_id] = (asyncio.create_task(self._answer(call_id, call)), call)

    def _cancel(self, call_id: int) -> None:
        if running := self._running.pop(call_id, None):
            task, call = running
            task.cancel()
            task.add_done_callback(lambda _: call.release())

    async def _answer(self, call_id: int, call: Call) -> None:
        try:
            response = await self._calls.serve(call)
        except PerdureError as error:
            call.release()
            self._refuse(call_id, error)
        else:
            self._queue(call_id, response, 0, "", call)
        self._running.pop(call_id, None)

    def _refuse(self, call_id: int, error: PerdureError) -> None:
        self._queue(call_id, b"", status_of(error).value[0], details_of(error))

    def _queue(self, call_id: int, response: bytes, code: int, message: str, *held: Call) -> None:
        claim = self._calls.unsent.charge(self._caller.flow, _ANSWER_BYTES + len(message))
        self._answers.append(_Answer(call_id, response, code, message, (claim, *held)))
        self._changed.set()

    async def _send(self) -> None:
        data, count = self._next_message()
        await self._context.write(data)
        self._forget(count)
        self._sent.set()

    def _next_message(self) -> tuple[bytes, int]:
        """As many of the first answers as fit in a message, and their count."""
        message, room = ExchangeResponse(), limits.REPLY_BYTES
        for each in self._answers:
            room -= len(each.response) + truncation.size_of(each.message) + _ANSWER_FRAMING_BYTES
            if room <= 0 and message.answers:
                break
            message.answers.add(id=each.id, response=each.response, code=each.code, message=each.message)
        return message.SerializeToString(), len(message.answers)

    def _forget(self, count: int) -> None:
        for _ in range(count):
            for held in self._answers.popleft().held:
                held.release()
