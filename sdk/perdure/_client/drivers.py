"""Runs operations: generators that yield the calls they need, and are sent the replies."""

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
    method: str
    request: Message
    # How long to keep trying, if not the client's timeout.
    seconds: float | None = None


class Pause(NamedTuple):
    seconds: float


CallSequence = Generator[Call | Pause, Any, T]


class Connected:
    """A client, or a handle that one gave out."""

    _connection: Connection
    _timeout: float


class SubClient(Connected):
    """A group of a client's calls, such as `client.schedules`."""

    def __init__(self, client: Connected) -> None:
        self._connection, self._timeout = client._connection, client._timeout


class BlockingDriver(Connected):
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
    """Makes a generator method a plain method of a `Blocking` class, and an async one of an `Awaiting` class."""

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
    """The items in `field` of every page, or the first `limit` of them."""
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
