"""Serves BatchService, which carries many calls on one stream. Each call is handled like a unary call."""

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
from perdure_server.rpc.auth.access import Caller, Keyring
from perdure_server.rpc.calls import LARGE_REQUEST_BYTES, Call, Calls, CallSource
from perdure_server.rpc.detached import detached
from perdure_server.rpc.overload.budget import Reservation

_CALLS_PER_MESSAGE = 10_000
# The most memory that parsing a message may take beyond the message's own length. A message with
# `_CALLS_PER_MESSAGE` calls takes far less, so a message that takes more has too many calls.
_MOST_OVERHEAD_BYTES = 4 * limits.MIB
# A message this short cannot take much memory to parse, so its cost is not estimated with `parsing.scan`.
_SHORT_MESSAGE_BYTES = 64 * limits.KIB
# After starting this many bytes of calls, a stream yields to the event loop so that other streams are served. A
# small call counts as `_LEAST_CALL_BYTES`.
_BYTES_BETWEEN_YIELDS, _LEAST_CALL_BYTES = 64 * limits.KIB, 320
_ANSWER_FRAMING_BYTES = 32
# The memory that an unsent answer takes besides its response or its error message.
_ANSWER_BYTES = 512


class _Answer(NamedTuple):
    id: int
    response: bytes
    code: int
    message: str
    # The reserved memory to release once the answer has been sent.
    to_release: tuple[Reservation | Call, ...]


class BatchStream:
    """The server's side of one batch stream. The asyncio task that creates it must also call `serve`."""

    def __init__(
        self, context: Any, calls: Calls, keyring: Keyring, caller: Caller, source: CallSource
    ) -> None:
        self._context = context
        self._calls = calls
        self._keyring = keyring
        self._caller = caller
        self._source = source._replace(stream=id(self))
        self._running: dict[int, tuple[asyncio.Task[None], Call]] = {}
        # The answers that have not been sent yet, oldest first.
        self._answers: deque[_Answer] = deque()
        self._bytes_since_yield = 0
        self._is_receiving = self._has_ended = False
        self._refusal: PerdureError | None = None
        self._serving = asyncio.current_task()
        self._changed, self._sent = asyncio.Event(), asyncio.Event()
        self._reading = detached(self._read())
        self._reading.add_done_callback(lambda _: self._changed.set())

    def finish(self) -> None:
        """Stop reading calls. The stream ends once the calls that were already read have been answered."""
        self._reading.cancel()

    def abort(self, refusal: PerdureError) -> None:
        """End the stream at once with this error, even during a write that is blocked because the caller is not
        reading.
        """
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
            # A read in progress is not cancelled, because gRPC would then leak its message. The read ends by itself
            # when the stream does.
            if not self._is_receiving:
                self._reading.cancel()
            for call_id in list(self._running):
                self._cancel(call_id)
            self._forget(len(self._answers))

    async def _read(self) -> None:
        while (data := await self._receive()) is not None:
            if (size := len(data)) > _SHORT_MESSAGE_BYTES:
                self._calls.stream_memory.check(self._source.peer)
            try:
                with self._reserve_for_message(size):
                    calls, cancelled = await self._unpack(data)
                    del data
                    while calls:
                        await self._start(*calls.popleft())
                for call_id in cancelled:
                    self._cancel(call_id)
            finally:
                # An error's traceback would keep the message in memory until the garbage collector next runs.
                data = None
                self._calls.stream_memory.settle(self._source.peer, size)

    async def _receive(self) -> bytes | None:
        self._is_receiving = True
        data = await self._context.read()
        self._is_receiving = False
        return None if data is grpc.aio.EOF or self._has_ended else data

    def _reserve_for_message(self, size: int) -> AbstractContextManager[object]:
        """Take the caller's one slot for a large message, since unpacking a message makes two more copies of it.

        A small message needs no slot. Raises `Overloaded` if the caller is already using its slot, or if the stream
        has been aborted.
        """
        if self._refusal is not None:
            raise self._refusal
        if size <= LARGE_REQUEST_BYTES:
            return nullcontext()
        return self._calls.large_messages.take_now(self._caller.fairness_key, 1)

    async def _unpack(self, data: bytes) -> tuple[deque[tuple[int, str, bytes]], list[int]]:
        """Return a message's calls and cancellations.

        Each call's request is copied out of the message, so that its memory is freed without waiting for the other
        calls.
        """
        self._bytes_since_yield = 0
        # Check the API key again, so that a revoked key ends the stream. If the database is unavailable, the stream
        # stays open, and each call fails separately when its own check does.
        with suppress(Unavailable):
            await self._keyring.identify(self._source.digest, self._source.peer)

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
        if self._bytes_since_yield > _BYTES_BETWEEN_YIELDS:
            self._bytes_since_yield = 0
            await asyncio.sleep(0)
        self._bytes_since_yield += max(len(data), _LEAST_CALL_BYTES)

        # While the caller is not reading its answers, stop starting its calls, so that answers cannot pile up.
        while self._answers and self._calls.unsent.is_over_share(self._caller.fairness_key):
            self._sent.clear()
            await self._sent.wait()

        if call_id in self._running:
            return
        try:
            call = await self._calls.admit(self._caller, self._source, method, data)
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

    def _queue(self, call_id: int, response: bytes, code: int, message: str, *to_release: Call) -> None:
        reservation = self._calls.unsent.charge(self._caller.fairness_key, _ANSWER_BYTES + len(message))
        self._answers.append(_Answer(call_id, response, code, message, (reservation, *to_release)))
        self._changed.set()

    async def _send(self) -> None:
        data, count = self._next_message()
        await self._context.write(data)
        self._forget(count)
        self._sent.set()

    def _next_message(self) -> tuple[bytes, int]:
        """Serialize as many of the oldest answers as fit in one message. Return the message and their count."""
        message, room = ExchangeResponse(), limits.REPLY_BYTES
        for each in self._answers:
            room -= len(each.response) + truncation.size_of(each.message) + _ANSWER_FRAMING_BYTES
            if room <= 0 and message.answers:
                break
            message.answers.add(id=each.id, response=each.response, code=each.code, message=each.message)
        return message.SerializeToString(), len(message.answers)

    def _forget(self, count: int) -> None:
        for _ in range(count):
            for to_release in self._answers.popleft().to_release:
                to_release.release()
