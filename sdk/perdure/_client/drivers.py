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


Steps = Generator[Call | Pause, Any, T]


class Driven:
    """A client, or a handle that one gave out."""

    _connection: Connection
    _timeout: float


class Part(Driven):
    """A group of a client's calls, such as `client.schedules`."""

    def __init__(self, client: Driven) -> None:
        self._connection, self._timeout = client._connection, client._timeout


class Blocking(Driven):
    def _do(self, call: Call | Pause) -> Any:
        if isinstance(call, Pause):
            return time.sleep(call.seconds)
        return self._connection.call(call.method, call.request, call.seconds or self._timeout)

    def _drive(self, steps: Steps[T]) -> T:
        try:
            call = next(steps)
            while True:
                try:
                    reply = self._do(call)
                except PerdureError as error:
                    call = steps.throw(error)
                else:
                    call = steps.send(reply)
        except StopIteration as finished:
            result: T = finished.value
            return result


class Awaiting(Driven):
    async def _do(self, call: Call | Pause) -> Any:
        if isinstance(call, Pause):
            return await asyncio.sleep(call.seconds)
        return await self._connection.call_async(call.method, call.request, call.seconds or self._timeout)

    async def _drive(self, steps: Steps[T]) -> T:
        try:
            call = next(steps)
            while True:
                try:
                    reply = await self._do(call)
                except PerdureError as error:
                    call = steps.throw(error)
                else:
                    call = steps.send(reply)
        except StopIteration as finished:
            result: T = finished.value
            return result


class operation(Generic[P, T]):
    """Makes a generator method a plain method of a `Blocking` class, and an async one of an `Awaiting` class."""

    def __init__(self, steps: Callable[Concatenate[Any, P], Steps[T]]) -> None:
        @wraps(steps)
        def blocking(owner: Blocking, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return owner._drive(steps(owner, *args, **kwargs))

        @wraps(steps)
        async def awaiting(owner: Awaiting, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return await owner._drive(steps(owner, *args, **kwargs))

        self._blocking, self._awaiting = blocking, awaiting

    @overload
    def __get__(self, instance: Blocking, owner: type) -> Callable[P, T]: ...
    @overload
    def __get__(self, instance: Awaiting, owner: type) -> Callable[P, Coroutine[Any, Any, T]]: ...
    @overload
    def __get__(self, instance: None, owner: type) -> Callable[..., Any]: ...
    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        function: Callable[..., Any] = self._awaiting if issubclass(owner, Awaiting) else self._blocking
        return function if instance is None else MethodType(function, instance)


def pages(method: str, request: Any, field: str, limit: int | None = None) -> Steps[list[Any]]:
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
