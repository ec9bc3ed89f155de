"""Lets each client call be written once, for both `Client` and `AsyncClient`.

A call is a generator that does no I/O. It yields a `Call` for each RPC that it needs, and is sent the reply, or has
the error thrown into it. `BlockingDriver` and `AsyncDriver` run such generators and make the RPCs.

If a request refers to blobs that were made in this process, the driver first uploads them. It holds them until the
request has been answered, and so a refused request leaves no blob behind.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine, Generator
from functools import cached_property, partial, wraps
from types import MethodType
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar, overload

from google.protobuf.message import Message

from perdure._client.request_ids import request_id
from perdure._payloads import blob_sources
from perdure._payloads.blob import BlobServer, current_server
from perdure._payloads.blob_sources import Source
from perdure._rpc.transport import Connection
from perdure._shared.errors import PerdureError

T = TypeVar("T")
P = ParamSpec("P")


class Call(NamedTuple):
    """An RPC for the driver to make."""

    method: str
    request: Message
    # How long to retry the RPC. None means the client's timeout.
    seconds: float | None = None


class Pause(NamedTuple):
    """A time for the driver to sleep."""

    seconds: float


class Upload(NamedTuple):
    """A blob for the driver to upload, and to hold for this long."""

    source: Source
    hold_seconds: float


Action = Call | Pause | Upload
CallSequence = Generator[Action, Any, T]


class Connected:
    """An object that calls the server: a client, or a handle that shares a client's connection."""

    _connection: Connection
    _timeout: float

    @cached_property
    def _blob_server(self) -> BlobServer:
        return BlobServer(partial(self._connection.blobs.read_part, seconds=self._timeout))

    def _advance(self, step: Callable[[Any], Action], outcome: Any) -> Action:
        """Run a `CallSequence` up to its next call. The blobs that it decodes are read from this object's server."""
        token = current_server.set(self._blob_server)
        try:
            return step(outcome)
        finally:
            current_server.reset(token)

    def _upload(
        self,
        sources: list[Source],
        hold_seconds: float = 0,
        raise_if_cancelled: Callable[[], None] = lambda: None,
    ) -> str:
        """Upload blobs, and return the name of their holder."""
        holder = request_id()
        try:
            for source in sources:
                upload = partial(self._connection.blobs.upload, source, holder)
                upload(0, self._timeout, raise_if_cancelled)
                if hold_seconds:
                    # This only renews the hold, so that its time counts from the end of the upload.
                    upload(hold_seconds, self._timeout, raise_if_cancelled)
        except BaseException:
            self._connection.blobs.release(holder)
            raise
        return holder


class SubClient(Connected):
    """Shares a client's connection. It is a handle, such as a `Run`, or a group of calls, such as `client.keys`."""

    def __init__(self, client: Connected) -> None:
        self._connection, self._timeout = client._connection, client._timeout


class BlockingDriver(Connected):
    """Runs a `CallSequence` on the calling thread."""

    def _perform(self, call: Action) -> Any:
        if isinstance(call, Pause):
            return time.sleep(call.seconds)
        if isinstance(call, Upload):
            return self._upload([call.source], call.hold_seconds)

        send = partial(self._connection.call, call.method, call.request, call.seconds or self._timeout)
        if not (sources := blob_sources.named_in(call.request)):
            return send()

        holder = self._upload(sources)
        try:
            return send()
        finally:
            self._connection.blobs.release(holder)

    def _drive(self, calls: CallSequence[T]) -> T:
        try:
            call = self._advance(calls.send, None)
            while True:
                try:
                    reply = self._perform(call)
                except PerdureError as error:
                    call = self._advance(calls.throw, error)
                else:
                    call = self._advance(calls.send, reply)
        except StopIteration as finished:
            result: T = finished.value
            return result


class AsyncDriver(Connected):
    """Runs a `CallSequence` on the running event loop."""

    async def _perform(self, call: Action) -> Any:
        if isinstance(call, Pause):
            return await asyncio.sleep(call.seconds)
        if isinstance(call, Upload):
            return await self._upload_on_thread([call.source], call.hold_seconds)

        send = partial(self._connection.call_async, call.method, call.request, call.seconds or self._timeout)
        if not (sources := blob_sources.named_in(call.request)):
            return await send()

        holder = await self._upload_on_thread(sources)
        try:
            return await send()
        finally:
            await asyncio.to_thread(self._connection.blobs.release, holder)

    async def _upload_on_thread(self, sources: list[Source], hold_seconds: float = 0) -> str:
        has_left = threading.Event()

        def raise_if_cancelled() -> None:
            if has_left.is_set():
                raise PerdureError("the upload was cancelled")

        try:
            return await asyncio.to_thread(self._upload, sources, hold_seconds, raise_if_cancelled)
        finally:
            has_left.set()

    async def _drive(self, calls: CallSequence[T]) -> T:
        try:
            call = self._advance(calls.send, None)
            while True:
                try:
                    reply = await self._perform(call)
                except PerdureError as error:
                    call = self._advance(calls.throw, error)
                else:
                    call = self._advance(calls.send, reply)
        except StopIteration as finished:
            result: T = finished.value
            return result


class operation(Generic[P, T]):
    """Makes a generator method a plain method in a `BlockingDriver`, and an async one in an `AsyncDriver`."""

    def __init__(self, calls: Callable[Concatenate[Any, P], CallSequence[T]]) -> None:
        @wraps(calls)
        def blocking(owner: BlockingDriver, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return owner._drive(calls(owner, *args, **kwargs))

        @wraps(calls)
        async def asynchronous(owner: AsyncDriver, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return await owner._drive(calls(owner, *args, **kwargs))

        self._blocking, self._asynchronous = blocking, asynchronous

    @overload
    def __get__(self, instance: BlockingDriver, owner: type) -> Callable[P, T]: ...
    @overload
    def __get__(self, instance: AsyncDriver, owner: type) -> Callable[P, Coroutine[Any, Any, T]]: ...
    @overload
    def __get__(self, instance: None, owner: type) -> Callable[..., Any]: ...
    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        function: Callable[..., Any] = (
            self._asynchronous if issubclass(owner, AsyncDriver) else self._blocking
        )
        return function if instance is None else MethodType(function, instance)


def pages(method: str, request: Any, field: str, limit: int | None = None) -> CallSequence[list[Any]]:
    """Call a paged RPC, and return the items in `field` of every page, or only the first `limit` items."""
    items: list[Any] = []
    while limit is None or len(items) < limit:
        if hasattr(request, "page_size"):
            request.page_size = 1_000 if limit is None else min(limit - len(items), 1_000)

        reply = yield Call(method, request)
        found = getattr(reply, field)
        items += [found] if isinstance(found, str) else found
        if not reply.next_page_token:
            break
        request.page_token = reply.next_page_token
    return items
