"""The connection to a server, and every gRPC option of both ends. The defaults would break our promises."""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import grpc
import tenacity
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from perdure import _limits as limits
from perdure._errors import InvalidRequest, PerdureError, Unavailable
from perdure._exchange import Exchange
from perdure._statuses import error_of
from perdure._workflow.loop import refuse_in_workflow
from perdure.v1 import (
    batch_service_pb2,
    log_service_pb2,
    run_service_pb2,
    schedule_service_pb2,
    worker_service_pb2,
)

DEFAULT_ADDRESS = "127.0.0.1:7420"

SERVICES = [
    worker_service_pb2.DESCRIPTOR.services_by_name["WorkerService"],
    run_service_pb2.DESCRIPTOR.services_by_name["RunService"],
    log_service_pb2.DESCRIPTOR.services_by_name["LogService"],
    schedule_service_pb2.DESCRIPTOR.services_by_name["ScheduleService"],
]

BATCH_SERVICE = batch_service_pb2.DESCRIPTOR.services_by_name["BatchService"]

_RESPONSE_TYPES = {
    method.name: GetMessageClass(method.output_type) for service in SERVICES for method in service.methods
}

_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]

CHANNEL_OPTIONS = [
    *_KEEPALIVE,
    # A restarted server is found within half a second.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
    # Otherwise https_proxy captures even localhost.
    ("grpc.enable_http_proxy", 0),
    # Otherwise a forked child shares its parent's socket.
    ("grpc.use_local_subchannel_pool", 1),
]

SERVER_OPTIONS = [
    *_KEEPALIVE,
    # Otherwise two servers bind one port without a word.
    ("grpc.so_reuseport", 0),
    # With room for the framing of a request that comes on a stream.
    ("grpc.max_receive_message_length", limits.REQUEST_BYTES + limits.KIB),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
    # Otherwise a burst of more than 1,000 calls has some of them cancelled.
    ("grpc.server.max_pending_requests", 20_000),
    ("grpc.server.max_pending_requests_hard_limit", 30_000),
]

_TOO_LATE = "the server did not answer in time"

RETRY_PAUSES = tenacity.wait_random_exponential(multiplier=0.02, max=0.5)


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not (port.isascii() and port.isdigit() and int(port) < 65536):
        raise InvalidRequest(f"the address must be HOST:PORT, such as {DEFAULT_ADDRESS}, not {address!r}")
    return host.strip("[]"), int(port)


class Sent(NamedTuple):
    """A call that is on a stream. Its answer is the serialized response."""

    answer: Future[bytes]
    give_up: Callable[[str], None]


class Connection:
    """A channel that opens on first use, once in each process. Threads and event loops may share it."""

    def __init__(self, address: str | None) -> None:
        self.address = address or os.environ.get("PERDURE_ADDRESS") or DEFAULT_ADDRESS
        split_address(self.address)
        self._lock = threading.Lock()
        self._channels: dict[int, tuple[grpc.Channel, dict[str, Any]]] = {}
        self._exchanges: dict[asyncio.AbstractEventLoop | None, Exchange] = {}
        self._closed = False

    def send(self, method: str, request: Message, seconds: float) -> "grpc.Future[Any]":
        """Make one try without waiting. `reply` unwraps the finished future."""
        future: grpc.Future[Any] = self._try(method, request, seconds, blocking=False)
        return future

    def reply(self, future: "grpc.Future[Any]") -> Any:
        try:
            return future.result()
        except grpc.RpcError as error:
            raise self._translate(error) from None
        except grpc.FutureCancelledError:
            raise Unavailable("the call was cancelled") from None

    def send_on_stream(self, method: str, request: Message) -> Sent:
        """Make one try, with no deadline, on a stream that threads share."""
        answer: Future[bytes] = Future()
        try:
            exchange = self._exchange(None)
        except PerdureError as error:
            answer.set_exception(error)
            return Sent(answer, lambda _: None)
        return Sent(answer, partial(exchange.give_up, exchange.send(method, _serialize(request), answer)))

    def call(self, method: str, request: Message, seconds: float) -> Any:
        """Make the call, and repeat it through transient errors for `seconds`."""
        deadline = time.monotonic() + seconds

        def once() -> Any:
            return self._try(method, request, deadline - time.monotonic(), blocking=True)

        try:
            return once()
        except Unavailable as error:
            first_error = error
        with _reporting(first_error):
            return tenacity.Retrying(**_retrying_until(deadline))(once)

    async def call_async(self, method: str, request: Message, seconds: float) -> Any:
        """As `call`, from any event loop. An aio channel would be tied to one."""
        deadline = time.monotonic() + seconds
        data = _serialize(request)

        async def once() -> Any:
            loop = asyncio.get_running_loop()
            exchange, answer = self._exchange(loop), loop.create_future()
            call_id = exchange.send(method, data, answer)
            timer = loop.call_later(deadline - time.monotonic(), exchange.give_up, call_id, _TOO_LATE)
            try:
                return _RESPONSE_TYPES[method].FromString(await answer)
            finally:
                timer.cancel()
                exchange.give_up(call_id, _TOO_LATE)

        try:
            return await once()
        except Unavailable as error:
            first_error = error
        with _reporting(first_error):
            return await tenacity.AsyncRetrying(**_retrying_until(deadline))(once)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            opened = self._channels.pop(os.getpid(), None)
        if opened:
            opened[0].close()

    def _try(self, method: str, request: Message, seconds: float, *, blocking: bool) -> Any:
        data, stub = _serialize(request), self._stubs()[method]

        try:
            return stub(data, timeout=seconds) if blocking else stub.future(data, timeout=seconds)
        except grpc.RpcError as error:
            raise self._translate(error) from None
        except ValueError:
            raise PerdureError("the client is closed") from None

    def _exchange(self, loop: asyncio.AbstractEventLoop | None) -> Exchange:
        stub, exchange = self._stubs()["Exchange"], self._exchanges.get(loop)
        if exchange is None or not exchange.is_open:
            try:
                exchange = Exchange(stub, self._translate, loop)
            except ValueError:
                raise PerdureError("the client is closed") from None
            with self._lock:
                self._exchanges = {each: other for each, other in self._exchanges.items() if other.is_open}
                self._exchanges[loop] = exchange
        return exchange

    def _stubs(self) -> dict[str, Any]:
        if opened := self._channels.get(os.getpid()):
            return opened[1]

        with self._lock:
            if self._closed:
                raise PerdureError("the client is closed")
            if os.getpid() not in self._channels:
                channel = grpc.insecure_channel(self.address, CHANNEL_OPTIONS)
                self._channels[os.getpid()] = (channel, _stubs_of(channel))
            return self._channels[os.getpid()][1]

    def _translate(self, error: grpc.RpcError) -> PerdureError:
        details = error.details() or ""
        translated = error_of(error.code().value[0], details)
        if not isinstance(translated, Unavailable) or details.startswith("the server"):
            return translated
        return Unavailable(f"cannot reach a Perdure server at {self.address} ({details.rpartition(': ')[2]})")


def _serialize(request: Message) -> bytes:
    refuse_in_workflow("a client")
    data = request.SerializeToString()
    limits.check_size(len(data), limits.REQUEST_BYTES, "the request")
    return data


def _stubs_of(channel: grpc.Channel) -> dict[str, Any]:
    stubs: dict[str, Any] = {
        method.name: channel.unary_unary(
            f"/{service.full_name}/{method.name}",
            response_deserializer=_RESPONSE_TYPES[method.name].FromString,
        )
        for service in SERVICES
        for method in service.methods
    }
    stubs["Exchange"] = channel.stream_stream(
        f"/{BATCH_SERVICE.full_name}/Exchange",
        batch_service_pb2.ExchangeRequest.SerializeToString,
        batch_service_pb2.ExchangeResponse.FromString,
    )
    return stubs


def _retrying_until(deadline: float) -> dict[str, Any]:
    return {
        "retry": tenacity.retry_if_exception_type(Unavailable),
        "wait": RETRY_PAUSES,
        "stop": tenacity.stop_before_delay(deadline - time.monotonic()),
    }


@contextlib.contextmanager
def _reporting(first_error: Unavailable) -> Any:
    """When the tries run out, the first error says why. The last is often just the deadline."""
    try:
        yield
    except tenacity.RetryError:
        raise first_error from None
