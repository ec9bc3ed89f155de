"""Lets each client call be written once, for both `Client` and `AsyncClient`.

A call is a generator that does no I/O. It yields a `Call` for each RPC that it needs, and is sent the reply, or has
the error thrown into it. `BlockingDriver` and `AsyncDriver` run such generators and make the RPCs.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Generator
from functools import wraps
from types import MethodType
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar, overload

from google.protobuf.message import Message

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


CallSequence = Generator[Call | Pause, Any, T]


class Connected:
    """An object that calls the server: a client, or a handle that shares a client's connection."""

    _connection: Connection
    _timeout: float


class SubClient(Connected):
    """A group of a client's calls, such as `client.schedules`."""

    def __init__(self, client: Connected) -> None:
        self._connection, self._timeout = client._connection, client._timeout


class BlockingDriver(Connected):
    """Runs a `CallSequence` on the calling thread."""

    def _perform(self, call: Call | Pause) -> Any:
        if isinstance(call, Pause):
            return time.sleep(call.seconds)
        return self._connection.call(call.method, call.request, call.seconds or self._timeout)

    def _drive(self, calls: CallSequence[T]) -> T:
        try:
            call = next(calls)
            while True:
                try:
                    reply = self._perform(call)
                except PerdureError as error:
                    call = calls.throw(error)
                else:
                    call = calls.send(reply)
        except StopIteration as finished:
            result: T = finished.value
            return result


class AsyncDriver(Connected):
    """Runs a `CallSequence` on the running event loop."""

    async def _perform(self, call: Call | Pause) -> Any:
        if isinstance(call, Pause):
            return await asyncio.sleep(call.seconds)
        return await self._connection.call_async(call.method, call.request, call.seconds or self._timeout)

    async def _drive(self, calls: CallSequence[T]) -> T:
        try:
            call = next(calls)
            while True:
                try:
                    reply = await self._perform(call)
                except PerdureError as error:
                    call = calls.throw(error)
                else:
                    call = calls.send(reply)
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
