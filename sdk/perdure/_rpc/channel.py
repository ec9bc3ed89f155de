"""A gRPC channel from one process to one server. It makes single tries of calls; `transport.py` retries them."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc

from perdure._rpc.batch_stream import Answer, BatchStream
from perdure._rpc.call_errors import translate
from perdure._rpc.overdue import SILENT_SERVER, Checks, OverdueWatch, UnaryCall
from perdure._shared import limits, versions
from perdure._shared.endpoints import Endpoints
from perdure._shared.errors import Unanswered, Unavailable
from perdure._shared.grpc_options import BATCH_SERVICE, CHANNEL_OPTIONS, SERVICES
from perdure.v1.batch_service_pb2 import ExchangeRequest, ExchangeResponse

Loop = asyncio.AbstractEventLoop | None
# Fails a call with `Unanswered` and the given reason, unless the call has been answered.
GiveUp = Callable[[str], None]

# A larger request is sent as a unary call. It gains nothing from a batch stream, and if a proxy refuses it as too
# large, no other call fails with it.
_MOST_STREAMED_BYTES = 128 * limits.KIB
# Long polls use a separate batch stream, so that a full stream of short calls can close without waiting for
# them. Also, a worker ends a waiting Lease call by sending another, and sharing a stream takes both to the
# same server even through a load balancer.
_LONG_POLLS = {"Lease", "GetResult", "WaitRun", "CallRun", "CallEntity"}
# How many health checks to send at once. A round-robin proxy with at most this many servers sends one to each.
_CHECKS_AT_ONCE = 8


class Channel:
    """Makes calls to one address. Requests and responses are passed as serialized bytes."""

    def __init__(self, endpoints: Endpoints, address: str) -> None:
        self.opened_at = time.monotonic()
        self.is_being_checked = False
        self.translate = partial(translate, address=address, uses_tls=endpoints.uses_tls)
        self._address = address
        self._metadata = endpoints.metadata[address] + versions.METADATA
        self._channel = channel = endpoints.open(address, CHANNEL_OPTIONS)
        self._lock = threading.Lock()
        self._streams: dict[tuple[Loop, bool], BatchStream] = {}
        self._watch = OverdueWatch(self.check)

        self._stubs: dict[str, Any] = {
            method.name: channel.unary_unary(f"/{service.full_name}/{method.name}")
            for service in SERVICES
            for method in service.methods
        }
        self._stream_stub: Any = channel.stream_stream(
            f"/{BATCH_SERVICE.full_name}/Exchange",
            ExchangeRequest.SerializeToString,
            ExchangeResponse.FromString,
        )

    def call(
        self, method: str, request: bytes, seconds: float, overdue_after: float, leave: Callable[[], None]
    ) -> bytes:
        """Make a blocking unary call, which counts as overdue after `overdue_after` seconds.

        `leave` is called if the call is overdue and the server seems frozen. It must close the channel, since
        nothing else can end a blocking call early.
        """
        self._watch.add(watched := UnaryCall(time.monotonic() + overdue_after, leave))
        try:
            response: bytes = self._stubs[method](request, timeout=seconds, metadata=self._metadata)
        except grpc.RpcError as error:
            raise self.translate(error) from None
        except ValueError:
            raise self._closed() from None
        finally:
            self._watch.remove(watched)
        return response

    def send(
        self, method: str, request: bytes, seconds: float | None, overdue_after: float
    ) -> "grpc.Future[bytes]":
        """Start a unary call. After `overdue_after` seconds, it is cancelled if its server seems frozen."""
        try:
            future: grpc.Future[bytes] = self._stubs[method].future(
                request, timeout=seconds, metadata=self._metadata
            )
        except ValueError:
            raise self._closed() from None

        self._watch.add(watched := UnaryCall(time.monotonic() + overdue_after, future.cancel))
        future.add_done_callback(lambda _: self._watch.remove(watched))
        return future

    def begin(self, method: str, request: bytes, answer: Answer, loop: Loop, overdue_after: float) -> GiveUp:
        """Start a call with no deadline, on a batch stream unless the request is large.

        The response is set on `answer`, from `loop` if that is given. The returned function abandons the call.
        """
        if len(request) > _MOST_STREAMED_BYTES:
            return self._begin_unary(method, request, answer, loop, overdue_after)

        key = (loop, method in _LONG_POLLS)
        stream = self._streams.get(key)
        while stream is None or (call_id := stream.send(method, request, answer)) is None:
            stream = self._open_stream(key)
        return partial(stream.give_up, call_id)

    def check(self, seconds: float) -> Checks:
        """Send several health checks at once, and count the outcomes.

        A server answers health checks even when it is overloaded, so silence means that it is frozen or
        unreachable.
        """
        try:
            check: Any = self._channel.unary_unary("/grpc.health.v1.Health/Check")
            calls = [check.future(b"", timeout=seconds) for _ in range(_CHECKS_AT_ONCE)]
        except ValueError:
            return Checks(0, 0)
        codes = [call.code() for call in calls]
        return Checks(codes.count(grpc.StatusCode.OK), codes.count(grpc.StatusCode.DEADLINE_EXCEEDED))

    def close(self) -> None:
        self._channel.close()

    def _open_stream(self, key: tuple[Loop, bool]) -> BatchStream:
        """Return the open batch stream for this key, opening one unless another thread has just done so."""
        with self._lock:
            self._streams = {each: other for each, other in self._streams.items() if other.is_open}
            if key not in self._streams:
                stub = partial(self._stream_stub, metadata=self._metadata)
                translate = partial(self.translate, on_stream=True)
                try:
                    self._streams[key] = BatchStream(stub, translate, key[0], self._watch)
                except ValueError:
                    raise self._closed() from None
            return self._streams[key]

    def _begin_unary(
        self, method: str, request: bytes, answer: Answer, loop: Loop, overdue_after: float
    ) -> GiveUp:
        call = self.send(method, request, None, overdue_after)
        # Only the first of the two functions below to take this lock may set the answer.
        unanswered = threading.Lock()

        def pass_on(_: object) -> None:
            if not unanswered.acquire(blocking=False) or answer.done():
                return
            if call.cancelled():
                answer.set_exception(Unanswered(SILENT_SERVER))
            elif isinstance(error := call.exception(), grpc.RpcError):
                answer.set_exception(self.translate(error))
            else:
                answer.set_result(call.result())

        def give_up(why: str) -> None:
            if unanswered.acquire(blocking=False):
                call.cancel()
                if not answer.done():
                    answer.set_exception(Unanswered(why))

        call.add_done_callback(pass_on if loop is None else partial(_call_on, loop, pass_on))
        return give_up

    def _closed(self) -> Unavailable:
        return Unavailable(f"the connection to {self._address} was closed")


def _call_on(loop: asyncio.AbstractEventLoop, function: Callable[[Any], None], argument: object) -> None:
    # If the loop has closed, nobody is waiting.
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(function, argument)
