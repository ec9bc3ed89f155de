"""The connection to a server: it repeats calls through transient errors, and fails over to another."""

import asyncio
import contextlib
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import grpc
import tenacity
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from perdure._rpc import first_release
from perdure._rpc.channel import Channel, GiveUp
from perdure._rpc.overdue import CHECK_SECONDS
from perdure._shared import limits, validation
from perdure._shared.endpoints import Endpoints, count_servers, is_name, split_address
from perdure._shared.errors import Overloaded, PerdureError, Unanswered, Unavailable
from perdure._shared.grpc_options import SERVICES
from perdure._shared.status_codes import is_in_the_servers_words
from perdure._util.running_workflow import refuse_in_workflow
from perdure.v1.run_service_pb2 import GetServerInfoRequest

_RESPONSE_TYPES = {
    method.name: GetMessageClass(method.output_type) for service in SERVICES for method in service.methods
}

_TOO_LATE = "the server did not answer in time"
# A call is overdue after this long. Each further try gets as much more.
_PATIENCE_SECONDS = 5
# A worker's heartbeats and results are overdue sooner, so that a lease lasts for several tries.
_WORKER_PATIENCE_SECONDS = 0.5
# A channel is kept for at least this long, so that an outage of every server does not make one for each call.
_LEAST_STAY_SECONDS = 0.1
# A server that is left but still answers gets this long to finish its open calls, since an answer may hold tasks.
_GRACE_SECONDS = 1

RETRY_PAUSES = tenacity.wait_random_exponential(multiplier=0.02, max=0.5)


class Sent(NamedTuple):
    """A call that is on its way. Its answer is the serialized response."""

    answer: Future[bytes]
    give_up: GiveUp


class Connection:
    """It opens on first use, once in each process. Threads and event loops may share it."""

    def __init__(self, endpoints: Endpoints) -> None:
        self._endpoints = endpoints
        self.has_spares = len(endpoints.addresses) > 1
        # At random, which spreads callers over the servers.
        self._index = random.SystemRandom().randrange(len(endpoints.addresses))
        self._lock = threading.Lock()
        self._channels: dict[int, Channel] = {}
        self._closed = False
        # Set once the server is known to be newer than the first release. See `first_release.py`.
        self._is_server_checked = False

    @property
    def address(self) -> str:
        return self._endpoints.addresses[self._index]

    def call(self, method: str, request: Message, seconds: float) -> Any:
        """Make the call, and repeat it through transient errors for `seconds`."""
        if feature := self._feature_to_check(method, request):
            with first_release.refusing_first_release(feature):
                self.call("GetServerInfo", GetServerInfoRequest(), seconds)
            self._is_server_checked = True

        data, allowances = _serialize(request), self._allowances(request, seconds)
        deadline = time.monotonic() + seconds

        def once() -> Any:
            with self._using() as channel:
                leave = partial(self._leave, channel, _GRACE_SECONDS)
                return _RESPONSE_TYPES[method].FromString(
                    channel.call(method, data, *next(allowances), leave)
                )

        try:
            return once()
        except Unavailable as error:
            first_error = error
        with _reporting(first_error):
            return tenacity.Retrying(**_retrying_until(deadline))(once)

    async def call_async(self, method: str, request: Message, seconds: float) -> Any:
        """As `call`, from any event loop. An aio channel would be tied to one."""
        if feature := self._feature_to_check(method, request):
            with first_release.refusing_first_release(feature):
                await self.call_async("GetServerInfo", GetServerInfoRequest(), seconds)
            self._is_server_checked = True

        data, allowances = _serialize(request), self._allowances(request, seconds)
        deadline, loop = time.monotonic() + seconds, asyncio.get_running_loop()

        async def once() -> Any:
            with self._using() as channel:
                answer, (allowed, patience) = loop.create_future(), next(allowances)
                give_up = channel.begin(method, data, answer, loop, patience)
                timer = loop.call_later(allowed, give_up, _TOO_LATE)
                try:
                    return _RESPONSE_TYPES[method].FromString(await answer)
                finally:
                    timer.cancel()
                    give_up(_TOO_LATE)

        try:
            return await once()
        except Unavailable as error:
            first_error = error
        with _reporting(first_error):
            return await tenacity.AsyncRetrying(**_retrying_until(deadline))(once)

    def send(
        self, method: str, request: Message, seconds: float, hear: Callable[[Any], None]
    ) -> "grpc.Future[Any] | None":
        """Make one try of a heartbeat without waiting. If it succeeds, `hear` gets the response."""
        try:
            channel = self._channel()
            call = channel.send(
                method, _serialize(request), seconds, _wait_of(request) + _WORKER_PATIENCE_SECONDS
            )
        except PerdureError:
            return None

        def end(_: object) -> None:
            if call.cancelled():
                return
            if isinstance(error := call.exception(), grpc.RpcError):
                self._note_error(channel, channel.translate(error), min(seconds, CHECK_SECONDS))
            else:
                hear(_RESPONSE_TYPES[method].FromString(call.result()))

        call.add_done_callback(end)
        return call

    def begin(self, method: str, request: Message) -> Sent:
        """Make one try with no deadline. Unless the request is large, it goes on a stream that threads share."""
        answer: Future[bytes] = Future()
        try:
            channel, data = self._channel(), _serialize(request)
            # The tries are not counted here, so a large request gets a second more for each MiB instead.
            patience = _wait_of(request) + _WORKER_PATIENCE_SECONDS + len(data) / limits.MIB
            give_up = channel.begin(method, data, answer, None, patience)
        except PerdureError as error:
            answer.set_exception(error)
            return Sent(answer, lambda _: None)

        answer.add_done_callback(lambda _: self._note_error(channel, answer.exception()))
        return Sent(answer, give_up)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            channel = self._channels.pop(os.getpid(), None)
        if channel:
            channel.close()

    def _feature_to_check(self, method: str, request: Message) -> str | None:
        return None if self._is_server_checked else first_release.ignored_feature(method, request)

    def _channel(self) -> Channel:
        if channel := self._channels.get(os.getpid()):
            return channel

        with self._lock:
            if self._closed:
                raise PerdureError("the client is closed")
            if os.getpid() not in self._channels:
                self._channels[os.getpid()] = Channel(self._endpoints, self.address)
                if not self.has_spares and is_name(host := split_address(self.address)[0]):
                    _in_the_background(self._look_for_spares, host)
            return self._channels[os.getpid()]

    def _look_for_spares(self, host: str) -> None:
        if count_servers(host) > 1:
            self.has_spares = True

    @contextlib.contextmanager
    def _using(self) -> Iterator[Channel]:
        channel = self._channel()
        try:
            yield channel
        except Unavailable as error:
            self._note_error(channel, error)
            raise

    def _note_error(
        self, channel: Channel, error: BaseException | None, patience: float = CHECK_SECONDS
    ) -> None:
        """Leave a server that fails, but not one that is only slow: moving its calls would add to the load."""
        if not isinstance(error, Unavailable) or isinstance(error, Overloaded):
            return

        if isinstance(error, Unanswered):
            if self.has_spares and not channel.is_doubted:
                channel.is_doubted = True
                _in_the_background(self._leave_if_dead, channel, patience)
            return

        # gRPC mends a broken connection by itself, but stays with a server that says it can't serve.
        # Even a single address may be a load balancer's, where a new connection can reach another server.
        is_worth_leaving = self.has_spares or is_in_the_servers_words(str(error))
        if is_worth_leaving and time.monotonic() > channel.opened_at + _LEAST_STAY_SECONDS:
            self._leave(channel, _GRACE_SECONDS)

    def _leave_if_dead(self, channel: Channel, patience: float) -> None:
        if not channel.check(patience).answered:
            self._leave(channel, grace=0)
        channel.is_doubted = False

    def _leave(self, channel: Channel, grace: float) -> None:
        """Closing the channel sends every other call that is waiting there on to the next server too."""
        with self._lock:
            if self._channels.get(os.getpid()) is not channel:
                return
            del self._channels[os.getpid()]
            self._index = (self._index + 1) % len(self._endpoints.addresses)
        # This may be one of the channel's own threads, which closing waits for.
        _in_the_background(_close_after, channel, grace)

    def _allowances(self, request: Message, seconds: float) -> Iterator[tuple[float, float]]:
        """How long each try may take, and after how long it is overdue."""
        deadline, patience = time.monotonic() + seconds, _wait_of(request)
        while True:
            patience += _PATIENCE_SECONDS
            left = deadline - time.monotonic()
            yield (min(left, patience) if self.has_spares else left), patience


def _wait_of(request: Message) -> float:
    """How long the server is asked to hold its answer."""
    return getattr(request, "wait_seconds", 0)


def _in_the_background(job: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=job, args=arguments, name="perdure-failover", daemon=True).start()


def _close_after(channel: Channel, seconds: float) -> None:
    time.sleep(seconds)
    channel.close()


def _serialize(request: Message) -> bytes:
    refuse_in_workflow("a client")
    data = request.SerializeToString()
    validation.check_size(len(data), limits.REQUEST_BYTES, "the request")
    return data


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
