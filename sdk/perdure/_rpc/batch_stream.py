"""The client's side of BatchService, which carries concurrent calls on one stream, several to a message.

gRPC's cost is per message, and its cost for a unary call is several times what the server spends on serving it.
"""

import asyncio
import atexit
import concurrent.futures
import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import grpc

from perdure._rpc.overdue import SILENT_SERVER, OverdueWatch
from perdure._shared.errors import PerdureError, Unanswered, Unavailable
from perdure._shared.status_codes import error_of
from perdure.v1.batch_service_pb2 import ExchangeRequest, ExchangeResponse

# The future that receives a call's serialized response.
Answer = asyncio.Future[bytes] | concurrent.futures.Future[bytes]

_MESSAGE_BYTES = 256 * 1024
_CALL_OVERHEAD = 64
_IDLE_SECONDS = 1
# A proxy treats a stream as one request, and nginx by default resets a request once it has carried 1 MiB.
_STREAM_BYTES = 1000 * 1024
# Streams are replaced after this long, because a reloaded proxy keeps its old process alive while any stream lasts.
_STREAM_SECONDS = 20
# A stream that has open calls is sent `_PROBE` once it has received nothing for `_QUIET_SECONDS`, or for
# `_FIRST_QUIET_SECONDS` if it has never received anything.
_QUIET_SECONDS, _FIRST_QUIET_SECONDS = 5, 0.5
_PROBE_SECONDS = 0.5


class _Call(NamedTuple):
    id: int
    # Empty to cancel the call with this id.
    method: str = ""
    request: bytes = b""


# A call that tests whether the server is alive. No method has this name, so a server refuses the call at
# once, however far behind it is with its work.
_PROBE = _Call(-1, "Probe")


class BatchStream:
    """One batch stream. It ends by itself when it is idle, full, old or broken, and the next call opens another.

    The calls' futures are resolved on `loop` or, if there is no loop, on the thread that reads the stream.
    """

    def __init__(
        self,
        stub: Any,
        translate: Callable[[grpc.RpcError], PerdureError],
        loop: asyncio.AbstractEventLoop | None,
        watch: OverdueWatch,
    ) -> None:
        self.is_open = True
        self._loop = loop
        self._translate = translate
        self._lock = threading.Lock()
        self._ids = itertools.count()
        self._sent_bytes = 0
        self._opened_at = time.monotonic()
        self._waiting: dict[int, Answer] = {}
        self._unflushed: list[_Call] = []
        self._outgoing: SimpleQueue[list[_Call] | None] = SimpleQueue()
        self._error: PerdureError | None = None
        self._watch = watch
        self._probe_at = self._opened_at + _FIRST_QUIET_SECONDS
        self._probed_at: float | None = None
        self._is_abandoned = False

        self._stream = stub(self._messages())
        self._receiver = threading.Thread(target=self._receive, name="perdure-exchange", daemon=True)
        # A stream that is still open when the interpreter finalizes can deadlock it.
        atexit.register(self._close_at_exit)
        watch.add(self)
        self._receiver.start()

    def send(self, method: str, request: bytes, answer: Answer) -> int | None:
        """Send a call and return its id, or return None if the stream is closed or full.

        A stream's first call is always accepted, whatever its size.
        """
        size = len(request) + _CALL_OVERHEAD
        with self._lock:
            if self._sent_bytes and not (self.is_open and self._has_room_for(size)):
                self.is_open = False
                self._end_if_finished()
                return None

            call_id = next(self._ids)
            self._sent_bytes += size
            self._waiting[call_id] = answer
            self._put(_Call(call_id, method, request))

        if self._error is not None:
            self._fail_all(self._error)
        return call_id

    def give_up(self, call_id: int, why: str) -> None:
        """Fail the call, unless it has been answered."""
        if (answer := self._waiting.pop(call_id, None)) is not None:
            self._put(_Call(call_id))
            if not answer.done():
                answer.set_exception(Unanswered(why))

    def overdue_seconds(self) -> float:
        """Return for how long the probe's answer has been overdue, and send a probe if one is due.

        An ordinary call may legitimately take long, so only an unanswered probe shows that the server is stuck.
        """
        now = time.monotonic()
        with self._lock:
            if self._probed_at is not None:
                return now - self._probed_at - _PROBE_SECONDS
            if self._waiting and now > self._probe_at:
                self._probed_at = now
                self._sent_bytes += _CALL_OVERHEAD
                self._outgoing.put([_PROBE])
        return 0

    def abandon(self) -> None:
        self.is_open, self._is_abandoned = False, True
        if stream := self._stream:
            stream.cancel()

    def _has_room_for(self, size: int) -> bool:
        """Whether the stream can take a call of this size.

        A stream with no open call refuses early, when it is half full or old. Replacing a stream while it is
        idle means that concurrent calls are seldom split over two streams.
        """
        if self._waiting:
            return self._sent_bytes + size <= _STREAM_BYTES
        is_young = time.monotonic() < self._opened_at + _STREAM_SECONDS
        return is_young and self._sent_bytes + size <= _STREAM_BYTES / 2

    def _end_if_finished(self) -> None:
        if not self.is_open and not self._waiting:
            self._outgoing.put(None)

    def _put(self, call: _Call) -> None:
        """Queue a call to be sent. The calls that are made in one iteration of an event loop share a message."""
        if self._loop is None:
            self._outgoing.put([call])
            return

        if not self._unflushed:
            self._loop.call_soon(self._flush)
        self._unflushed.append(call)

    def _flush(self) -> None:
        self._outgoing.put(self._unflushed)
        self._unflushed = []

    def _deliver(self, response: ExchangeResponse) -> None:
        for each in response.answers:
            answer = self._waiting.pop(each.id, None)
            if answer is None or answer.done():
                continue
            if each.code:
                answer.set_exception(error_of(each.code, each.message))
            else:
                answer.set_result(each.response)
        self._end_if_finished()

    def _fail_all(self, error: PerdureError) -> None:
        self._error = error
        for call_id in list(self._waiting):
            answer = self._waiting.pop(call_id, None)
            if answer is not None and not answer.done():
                answer.set_exception(type(error)(*error.args))

    def _messages(self) -> Iterator[ExchangeRequest]:
        """Yield the stream's messages.

        The calls that were queued while the previous message was being sent share a message, as far as they
        fit.
        """
        message, room = ExchangeRequest(), _MESSAGE_BYTES
        while calls := self._next_calls():
            for call in calls:
                size = len(call.request) + _CALL_OVERHEAD
                if size > room and room < _MESSAGE_BYTES:
                    yield message
                    message, room = ExchangeRequest(), _MESSAGE_BYTES

                room -= size
                if call.method:
                    message.calls.add(id=call.id, method=call.method, request=call.request)
                else:
                    message.cancelled.append(call.id)

            if self._outgoing.empty():
                yield message
                message, room = ExchangeRequest(), _MESSAGE_BYTES

    def _next_calls(self) -> list[_Call] | None:
        while True:
            try:
                return self._outgoing.get(timeout=_IDLE_SECONDS)
            except Empty:
                with self._lock:
                    if not self._waiting or (self._loop is not None and self._loop.is_closed()):
                        self.is_open = False
                        return None

    def _receive(self) -> None:
        error: PerdureError = Unavailable("the stream to the server has ended")
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            try:
                for response in self._stream:
                    with self._lock:
                        self._probe_at, self._probed_at = time.monotonic() + _QUIET_SECONDS, None
                    self._hand_over(self._deliver, response)
            except grpc.RpcError as broken:
                error = Unanswered(SILENT_SERVER) if self._is_abandoned else self._translate(broken)
            self.is_open = False
            self._hand_over(self._fail_all, error)

        self.is_open = False
        self._outgoing.put(None)
        self._stream.cancel()
        self._stream = None
        self._watch.remove(self)
        atexit.unregister(self._close_at_exit)

    def _hand_over(self, give: Callable[[Any], None], value: Any) -> None:
        if self._loop is None:
            give(value)
        else:
            self._loop.call_soon_threadsafe(give, value)

    def _close_at_exit(self) -> None:
        if stream := self._stream:
            stream.cancel()
        del stream
        self._receiver.join(1)
