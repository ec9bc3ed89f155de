"""One process's channel to one server."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc

from perdure._rpc.batch_stream import Answer, Exchange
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

# A larger request gains nothing from a stream. As a unary call, it is also the only one that a proxy can refuse.
_MOST_STREAMED_BYTES = 128 * limits.KIB
# These calls have a stream to themselves, so that they keep no full stream open. A Lease that is sent to end
# another then also reaches the same server, even through a proxy that balances streams.
_LONG_POLLS = {"Lease", "GetResult", "WaitRun"}
# A proxy that takes its servers in turn sends one of these to each, if it has no more servers than this.
_CHECKS_AT_ONCE = 8


class Channel:
    """Its requests and responses are serialized."""

    def __init__(self, endpoints: Endpoints, address: str) -> None:
        self.opened_at = time.monotonic()
        self.is_doubted = False
        self.translate = partial(translate, address=address, uses_tls=endpoints.uses_tls)
        self._address = address
        self._metadata = endpoints.metadata[address] + versions.METADATA
        self._channel = channel = endpoints.open(address, CHANNEL_OPTIONS)
        self._lock = threading.Lock()
        self._exchanges: dict[tuple[Loop, bool], Exchange] = {}
        self._watch = OverdueWatch(self.check)

        self._stubs: dict[str, Any] = {
            method.name: channel.unary_unary(f"/{service.full_name}/{method.name}")
            for service in SERVICES
            for method in service.methods
        }
        self._exchange_stub: Any = channel.stream_stream(
            f"/{BATCH_SERVICE.full_name}/Exchange",
            ExchangeRequest.SerializeToString,
            ExchangeResponse.FromString,
        )

    def call(
        self, method: str, request: bytes, seconds: float, patience: float, leave: Callable[[], None]
    ) -> bytes:
        """The call is overdue after `patience`. Only closing the channel can end it early, which `leave` does."""
        self._watch.add(watched := UnaryCall(time.monotonic() + patience, leave))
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
        self, method: str, request: bytes, seconds: float | None, patience: float
    ) -> "grpc.Future[bytes]":
        """The call is overdue after `patience`, and is cancelled if it seems to be at a frozen server."""
        try:
            future: grpc.Future[bytes] = self._stubs[method].future(
                request, timeout=seconds, metadata=self._metadata
            )
        except ValueError:
            raise self._closed() from None

        self._watch.add(watched := UnaryCall(time.monotonic() + patience, future.cancel))
        future.add_done_callback(lambda _: self._watch.remove(watched))
        return future

    def begin(self, method: str, request: bytes, answer: Answer, loop: Loop, patience: float) -> GiveUp:
        """Make a call with no deadline, in the cheapest way. `answer` is set on `loop`, if there is one."""
        if len(request) > _MOST_STREAMED_BYTES:
            return self._begin_unary(method, request, answer, loop, patience)

        key = (loop, method in _LONG_POLLS)
        exchange = self._exchanges.get(key)
        while exchange is None or (call_id := exchange.send(method, request, answer)) is None:
            exchange = self._open_exchange(key)
        return partial(exchange.give_up, call_id)

    def check(self, seconds: float) -> Checks:
        """A server's process answers these, however far behind it may be with its work."""
        try:
            check: Any = self._channel.unary_unary("/grpc.health.v1.Health/Check")
            calls = [check.future(b"", timeout=seconds) for _ in range(_CHECKS_AT_ONCE)]
        except ValueError:
            return Checks(0, 0)
        codes = [call.code() for call in calls]
        return Checks(codes.count(grpc.StatusCode.OK), codes.count(grpc.StatusCode.DEADLINE_EXCEEDED))

    def close(self) -> None:
        self._channel.close()

    def _open_exchange(self, key: tuple[Loop, bool]) -> Exchange:
        """Another thread may just have opened it."""
        with self._lock:
            self._exchanges = {each: other for each, other in self._exchanges.items() if other.is_open}
            if key not in self._exchanges:
                stub = partial(self._exchange_stub, metadata=self._metadata)
                translate = partial(self.translate, on_stream=True)
                try:
                    self._exchanges[key] = Exchange(stub, translate, key[0], self._watch)
                except ValueError:
                    raise self._closed() from None
            return self._exchanges[key]

    def _begin_unary(
        self, method: str, request: bytes, answer: Answer, loop: Loop, patience: float
    ) -> GiveUp:
        call = self.send(method, request, None, patience)
        # Whichever of the two functions takes this lock first sets the answer.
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
