"""Carries one event loop's concurrent calls on a stream, several to a message.

gRPC's cost is per message, and it is several times what the server spends on a call.
"""

import asyncio
import atexit
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import Any

import grpc

from perdure._errors import PerdureError, Unavailable
from perdure._statuses import error_of
from perdure.v1.batch_service_pb2 import ExchangeRequest, ExchangeResponse

_MESSAGE_BYTES = 256 * 1024
_CALL_OVERHEAD = 64
_IDLE_SECONDS = 1


class Exchange:
    """It ends by itself when it is idle or its stream breaks, and the next call opens another.

    Only the loop's thread touches the calls. Two other threads just move messages.
    """

    def __init__(self, stub: Any, translate: Callable[[grpc.RpcError], PerdureError]) -> None:
        self.is_open = True
        self._loop = asyncio.get_running_loop()
        self._translate = translate
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[bytes]] = {}
        self._unsent: ExchangeRequest | None = None
        self._room = 0
        self._outgoing: SimpleQueue[ExchangeRequest | None] = SimpleQueue()

        self._stream = stub(self._messages())
        self._receiver = threading.Thread(target=self._receive, name="perdure-exchange", daemon=True)
        # A stream that is still open when the interpreter finalizes can deadlock it.
        atexit.register(self._abandon)
        self._receiver.start()

    async def call(self, method: str, request: bytes, seconds: float) -> bytes:
        call_id = next(self._ids)
        answer: asyncio.Future[bytes] = self._loop.create_future()
        self._waiting[call_id] = answer
        self._next_message(len(request)).calls.add(id=call_id, method=method, request=request)

        try:
            async with asyncio.timeout(seconds):
                return await answer
        except TimeoutError:
            raise Unavailable("the server did not answer in time") from None
        finally:
            if self._waiting.pop(call_id, None) is not None:
                self._next_message(0).cancelled.append(call_id)

    def _next_message(self, size: int) -> ExchangeRequest:
        """All that is asked in one turn of the loop goes together, as far as it fits."""
        if size > self._room:
            self._flush()
        if self._unsent is None:
            self._unsent, self._room = ExchangeRequest(), _MESSAGE_BYTES
            self._loop.call_soon(self._flush)
        self._room -= size + _CALL_OVERHEAD
        return self._unsent

    def _flush(self) -> None:
        if self._unsent is not None:
            self._outgoing.put(self._unsent)
            self._unsent = None

    def _deliver(self, response: ExchangeResponse) -> None:
        for each in response.answers:
            answer = self._waiting.pop(each.id, None)
            if answer is None or answer.done():
                continue
            if each.code:
                answer.set_exception(error_of(each.code, each.message))
            else:
                answer.set_result(each.response)

    def _end(self, error: PerdureError) -> None:
        self.is_open = False
        while self._waiting:
            _, answer = self._waiting.popitem()
            if not answer.done():
                answer.set_exception(type(error)(*error.args))

    def _messages(self) -> Iterator[ExchangeRequest]:
        while True:
            try:
                message = self._outgoing.get(timeout=_IDLE_SECONDS)
            except Empty:
                # A call that slips in just now finds the stream ended, and is repeated on the next.
                if not self._waiting or self._loop.is_closed():
                    self.is_open = False
                    return
                continue

            if message is None:
                return
            yield message

    def _receive(self) -> None:
        error: PerdureError = Unavailable("the server ended the stream")
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            try:
                for response in self._stream:
                    self._loop.call_soon_threadsafe(self._deliver, response)
            except grpc.RpcError as broken:
                error = self._translate(broken)
            self._loop.call_soon_threadsafe(self._end, error)

        self.is_open = False
        self._outgoing.put(None)
        self._stream.cancel()
        self._stream = None
        atexit.unregister(self._abandon)

    def _abandon(self) -> None:
        if stream := self._stream:
            stream.cancel()
        del stream
        self._receiver.join(1)
