"""`Entity` and `AsyncEntity`: handles through which a client calls and reads one entity."""

from collections.abc import Callable, Coroutine
from typing import Any, ClassVar, Generic, TypeVar, overload

from perdure._client.deadlines import Deadline
from perdure._client.drivers import (
    AsyncDriver,
    BlockingDriver,
    Call,
    CallSequence,
    Connected,
    SubClient,
    operation,
)
from perdure._client.request_ids import request_id
from perdure._client.run import AsyncRun, BaseRun, Run
from perdure._definitions.arguments import Duration
from perdure._definitions.entity_address import EntityAddress, EntityCall
from perdure._payloads.codec import Packed
from perdure._util.tracing import start_span
from perdure.v1 import entity_service_pb2 as wire

E = TypeVar("E")
In = TypeVar("In")
Out = TypeVar("Out")
Async = Coroutine[Any, Any, Out]


class BaseEntity(SubClient):
    """What `Entity` and `AsyncEntity` share."""

    _run_type: ClassVar[type[BaseRun]]

    def __init__(self, client: Connected, entity: type | str, key: str) -> None:
        super().__init__(client)
        self._address = EntityAddress(entity, key)
        self.name, self.key = self._address.id.name, key

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} {self.key!r}>"

    @operation
    def delete(self, *, id: str | None = None, timeout: Duration | None = None) -> CallSequence[None]:
        """Delete the state, once the earlier calls have ended. This needs no worker. A later call starts afresh."""
        yield from self._call(self._address.deletion(id), timeout)

    def _call(self, call: EntityCall, timeout: Duration | None) -> CallSequence[Any]:
        deadline = Deadline(timeout)
        reply = yield deadline.first_poll("CallEntity", _request(call), self._timeout)
        return (yield from self._run_of(call, reply)._result(deadline, reply.result))

    def _send(self, call: EntityCall) -> CallSequence[Any]:
        return self._run_of(call, (yield Call("CallEntity", _request(call))))

    def _state(self) -> CallSequence[Any]:
        reply = yield Call("GetEntity", wire.GetEntityRequest(entity=self._address.id, unmasked=True))
        return self._address.read_state(Packed(reply.state_json, reply.state_hints))

    def _run_of(self, call: EntityCall, reply: wire.CallEntityResponse) -> BaseRun:
        return self._run_type(
            self, reply.run_id, existed=reply.existed, result_codec=lambda: call.output_codec
        )


def _request(call: EntityCall) -> wire.CallEntityRequest:
    traceparent, tracestate = start_span(call.message.entity.name)
    return wire.CallEntityRequest(
        call=call.message,
        input_json=call.input.json,
        input_hints=call.input.hints,
        request_id=request_id(),
        traceparent=traceparent,
        tracestate=tracestate,
    )


class Entity(BaseEntity, BlockingDriver, Generic[E]):
    """A handle on the entity with one `name` and `key`, as `Client.entity` returns it.

    Each call is a run of its own. The calls of one key run one at a time, in order of arrival. A repeated call with the
    same `id` is the same run, so it takes effect once.
    """

    _run_type = Run

    @overload
    def call(
        self,
        method: Callable[[E, In], Async[Out]],
        input: In,
        *,
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Out: ...
    @overload
    def call(
        self, method: Callable[[E], Async[Out]], *, id: str | None = None, timeout: Duration | None = None
    ) -> Out: ...
    @overload
    def call(
        self,
        method: str,
        input: Any = None,
        *,
        returns: type[Out],
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Out: ...
    @overload
    def call(
        self,
        method: str,
        input: Any = None,
        *,
        returns: Any = Any,
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Any: ...
    def call(
        self,
        method: Any,
        input: Any = None,
        *,
        returns: Any = Any,
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Any:
        """Call a method, and return its result, or raise `RunFailed` or `RunCancelled`.

        If `timeout` passes first, this raises `TimeoutError`, and the call goes on.
        """
        return self._drive(self._call(self._address.call(method, input, id, None, returns), timeout))

    @overload
    def send(
        self,
        method: Callable[[E, In], Async[Out]],
        input: In,
        *,
        id: str | None = None,
        delay: Duration | None = None,
    ) -> Run[Out]: ...
    @overload
    def send(
        self, method: Callable[[E], Async[Out]], *, id: str | None = None, delay: Duration | None = None
    ) -> Run[Out]: ...
    @overload
    def send(
        self, method: str, input: Any = None, *, id: str | None = None, delay: Duration | None = None
    ) -> Run[Any]: ...
    def send(
        self, method: Any, input: Any = None, *, id: str | None = None, delay: Duration | None = None
    ) -> Any:
        """Store a call and return its run, without waiting. With `delay`, the call joins the queue when it is due."""
        return self._drive(self._send(self._address.call(method, input, id, delay)))

    def state(self) -> E:
        """Return the state as last committed, or the defaults if the key is new. This needs no worker.

        For an entity that was named by a string, this is a dictionary, which is empty if the key is new.
        """
        state: E = self._drive(self._state())
        return state


class AsyncEntity(BaseEntity, AsyncDriver, Generic[E]):
    """An `Entity` whose methods are awaited."""

    _run_type = AsyncRun

    @overload
    async def call(
        self,
        method: Callable[[E, In], Async[Out]],
        input: In,
        *,
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Out: ...
    @overload
    async def call(
        self, method: Callable[[E], Async[Out]], *, id: str | None = None, timeout: Duration | None = None
    ) -> Out: ...
    @overload
    async def call(
        self,
        method: str,
        input: Any = None,
        *,
        returns: type[Out],
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Out: ...
    @overload
    async def call(
        self,
        method: str,
        input: Any = None,
        *,
        returns: Any = Any,
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Any: ...
    async def call(
        self,
        method: Any,
        input: Any = None,
        *,
        returns: Any = Any,
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Any:
        """See `Entity.call`."""
        return await self._drive(self._call(self._address.call(method, input, id, None, returns), timeout))

    @overload
    async def send(
        self,
        method: Callable[[E, In], Async[Out]],
        input: In,
        *,
        id: str | None = None,
        delay: Duration | None = None,
    ) -> AsyncRun[Out]: ...
    @overload
    async def send(
        self, method: Callable[[E], Async[Out]], *, id: str | None = None, delay: Duration | None = None
    ) -> AsyncRun[Out]: ...
    @overload
    async def send(
        self, method: str, input: Any = None, *, id: str | None = None, delay: Duration | None = None
    ) -> AsyncRun[Any]: ...
    async def send(
        self, method: Any, input: Any = None, *, id: str | None = None, delay: Duration | None = None
    ) -> Any:
        """See `Entity.send`."""
        return await self._drive(self._send(self._address.call(method, input, id, delay)))

    async def state(self) -> E:
        """See `Entity.state`."""
        state: E = await self._drive(self._state())
        return state
