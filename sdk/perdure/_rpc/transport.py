"""The connection to a server. It retries calls after transient errors, and fails over to another server."""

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
from perdure._rpc.blob_transfers import BlobTransfers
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
# A call's first try is overdue after this long. Each further try is allowed this much longer than the one before.
_OVERDUE_SECONDS = 5
# A worker's heartbeats and results are overdue sooner, so that several tries fit in one lease period.
_WORKER_OVERDUE_SECONDS = 0.5
# A channel is kept for at least this long, so that an outage of all servers does not open a channel for each call.
_LEAST_STAY_SECONDS = 0.1
# After a failover, the old server gets this long to answer its open calls, since an answer may carry tasks.
_GRACE_SECONDS = 1

RETRY_PAUSES = tenacity.wait_random_exponential(multiplier=0.02, max=0.5)


class Sent(NamedTuple):
    """A call in flight. Its `answer` receives the serialized response."""

    answer: Future[bytes]
    give_up: GiveUp


class Connection:
    """A connection to one of the servers. Threads and event loops may share it.

    It opens a channel on first use, and a separate channel in each forked process.
    """

    def __init__(self, endpoints: Endpoints) -> None:
        self._endpoints = endpoints
        self.has_spares = len(endpoints.addresses) > 1
        # Start at a random address, which spreads callers over the servers.
        self._index = random.SystemRandom().randrange(len(endpoints.addresses))
        self._lock = threading.Lock()
        self._channels: dict[int, Channel] = {}
        self._closed = False
        # Set once the server is known to be newer than the first release. See `first_release.py`.
        self._is_server_checked = False
        self.blobs = BlobTransfers(self.call)

    @property
    def address(self) -> str:
        return self._endpoints.addresses[self._index]

    def call(self, method: str, request: Message, seconds: float) -> Any:
        """Make a blocking call, and retry it after transient errors for up to `seconds`."""
        if feature := self._feature_to_check(method, request):
            with first_release.refusing_first_release(feature):
                self.call("GetServerInfo", GetServerInfoRequest(), seconds)
            self._is_server_checked = True

        data, time_limits = _serialize(request), self._time_limits(request, seconds)
        deadline = time.monotonic() + seconds

        def once() -> Any:
            with self._using() as channel:
                leave = partial(self._leave, channel, _GRACE_SECONDS)
                return _RESPONSE_TYPES[method].FromString(
                    channel.call(method, data, *next(time_limits), leave)
                )

        try:
            return once()
        except Unavailable as error:
            first_error = error
        with _raising_first_error(first_error):
            return tenacity.Retrying(**_retrying_until(deadline))(once)

    async def call_async(self, method: str, request: Message, seconds: float) -> Any:
        """Like `call`, but from any event loop.

        It does not use gRPC's asyncio channel, which is tied to a single loop.
        """
        if feature := self._feature_to_check(method, request):
            with first_release.refusing_first_release(feature):
                await self.call_async("GetServerInfo", GetServerInfoRequest(), seconds)
            self._is_server_checked = True

        data, time_limits = _serialize(request), self._time_limits(request, seconds)
        deadline, loop = time.monotonic() + seconds, asyncio.get_running_loop()

        async def once() -> Any:
            with self._using() as channel:
                answer, (allowed, overdue_after) = loop.create_future(), next(time_limits)
                give_up = channel.begin(method, data, answer, loop, overdue_after)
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
        with _raising_first_error(first_error):
            return await tenacity.AsyncRetrying(**_retrying_until(deadline))(once)

    def send(
        self, method: str, request: Message, seconds: float, on_response: Callable[[Any], None]
    ) -> "grpc.Future[Any] | None":
        """Start one try of a heartbeat, without waiting. If the try succeeds, `on_response` gets the response."""
        try:
            channel = self._channel()
            call = channel.send(
                method, _serialize(request), seconds, _wait_of(request) + _WORKER_OVERDUE_SECONDS
            )
        except PerdureError:
            return None

        def end(_: object) -> None:
            if call.cancelled():
                return
            if isinstance(error := call.exception(), grpc.RpcError):
                self._note_error(channel, channel.translate(error), min(seconds, CHECK_SECONDS))
            else:
                on_response(_RESPONSE_TYPES[method].FromString(call.result()))

        call.add_done_callback(end)
        return call

    def begin(self, method: str, request: Message) -> Sent:
        """Start one try with no deadline. Unless the request is large, it goes on a batch stream that threads share."""
        answer: Future[bytes] = Future()
        try:
            channel, data = self._channel(), _serialize(request)
            # Allow one more second for each MiB, so that a large request can finish uploading. Unlike `call`,
            # this method does not count tries, so it can't allow more time on each.
            overdue_after = _wait_of(request) + _WORKER_OVERDUE_SECONDS + len(data) / limits.MIB
            give_up = channel.begin(method, data, answer, None, overdue_after)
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
        self, channel: Channel, error: BaseException | None, overdue_after: float = CHECK_SECONDS
    ) -> None:
        """Fail over if the error shows that the server is down. A slow server is kept, since moving calls adds load."""
        if not isinstance(error, Unavailable) or isinstance(error, Overloaded):
            return

        if isinstance(error, Unanswered):
            if self.has_spares and not channel.is_being_checked:
                channel.is_being_checked = True
                _in_the_background(self._leave_if_dead, channel, overdue_after)
            return

        # With only one address, a broken connection is left to gRPC, which reconnects by itself. But if the
        # server itself answered UNAVAILABLE, open a new channel: the address may be a load balancer's, and a
        # new connection may reach another server.
        is_worth_leaving = self.has_spares or is_in_the_servers_words(str(error))
        if is_worth_leaving and time.monotonic() > channel.opened_at + _LEAST_STAY_SECONDS:
            self._leave(channel, _GRACE_SECONDS)

    def _leave_if_dead(self, channel: Channel, overdue_after: float) -> None:
        if not channel.check(overdue_after).answered:
            self._leave(channel, grace=0)
        channel.is_being_checked = False

    def _leave(self, channel: Channel, grace: float) -> None:
        """Move on to the next address, and close the old channel after `grace` seconds.

        The calls that still wait on the old channel then fail, and are retried at the new address.
        """
        with self._lock:
            if self._channels.get(os.getpid()) is not channel:
                return
            del self._channels[os.getpid()]
            self._index = (self._index + 1) % len(self._endpoints.addresses)
        # Close in the background, because closing waits for the channel's threads, and this may be one of them.
        _in_the_background(_close_after, channel, grace)

    def _time_limits(self, request: Message, seconds: float) -> Iterator[tuple[float, float]]:
        """Yield, for each try in order, its deadline in seconds and the time after which it is overdue."""
        deadline, overdue_after = time.monotonic() + seconds, _wait_of(request)
        while True:
            overdue_after += _OVERDUE_SECONDS
            left = deadline - time.monotonic()
            yield (min(left, overdue_after) if self.has_spares else left), overdue_after


def _wait_of(request: Message) -> float:
    """Return how long the request asks the server to wait before answering, which is 0 unless it is a long poll."""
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
def _raising_first_error(first_error: Unavailable) -> Any:
    """When the retries run out, raise the first error.

    The first error names the cause, whereas the last is often just that the deadline has passed.
    """
    try:
        yield
    except tenacity.RetryError:
        raise first_error from None
