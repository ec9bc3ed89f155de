"""The handles through which workflow code reaches other runs and entities. Each of their methods makes a step."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar, overload

from perdure._definitions.arguments import Duration, seconds
from perdure._definitions.entity_address import EntityAddress, EntityCall
from perdure._payloads.codec import PLAIN, Codec, Packed, codec_for
from perdure._shared import run_requests, validation
from perdure._shared.enums import SignalResult
from perdure._workflow.instance import current
from perdure._workflow.steps import calls
from perdure.v1.run_request_pb2 import RunRequest

E = TypeVar("E")
In = TypeVar("In")
Out = TypeVar("Out")
Async = Coroutine[Any, Any, Out]
Step = Coroutine[Any, Any, Out]

_NO_INPUT = Packed("")


class WorkflowRun:
    """Another run, as `workflow.get_run` returns it. Its methods are those of `Run`, and each takes effect once.

    A step that fails raises a `Failure` that is also the error that a client would get, such as `RunFailed`.
    """

    def __init__(self, id: str) -> None:
        validation.check_name(id, "the run id")
        self.id = id

    def __repr__(self) -> str:
        return f"<WorkflowRun {self.id}>"

    @overload
    def result(self, timeout: Duration | None = None, *, returns: type[Out]) -> Step[Out]: ...
    @overload
    def result(self, timeout: Duration | None = None, *, returns: Any = Any) -> Step[Any]: ...
    def result(self, timeout: Duration | None = None, *, returns: Any = Any) -> Step[Any]:
        """Make a step that waits for the run to end, and returns its result as `returns`."""
        return _within(
            timeout, lambda: _step("result", RunRequest(result_of=self.id), output=codec_for(returns))
        )

    def signal(self, name: str, payload: Any = None, *, id: str | None = None) -> Step[SignalResult]:
        """Make a step that sends a signal. See `Run.signal`."""
        request = RunRequest(signal=self._message("signal", name, id))
        step = _step(f"signal {name}", request, PLAIN.pack(payload, "payload"))
        step.convert = SignalResult
        return step

    @overload
    def call(
        self,
        name: str,
        payload: Any = None,
        *,
        returns: type[Out],
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Step[Out]: ...
    @overload
    def call(
        self,
        name: str,
        payload: Any = None,
        *,
        returns: Any = Any,
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Step[Any]: ...
    def call(
        self,
        name: str,
        payload: Any = None,
        *,
        returns: Any = Any,
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Step[Any]:
        """Make a step that sends a call, and returns its reply as `returns`. See `Run.call`."""
        request, packed = RunRequest(call=self._message("call", name, id)), PLAIN.pack(payload, "payload")
        return _within(timeout, lambda: _step(f"call {name}", request, packed, codec_for(returns)))

    def cancel(self, force: bool = False) -> Step[None]:
        """Make a step that cancels the run. It does not wait for the run to compensate. See `Run.cancel`."""
        return _step("cancel", RunRequest(cancel=RunRequest.Cancel(run_id=self.id, force=force)))

    def _message(self, kind: str, name: str, id: str | None) -> RunRequest.Message:
        validation.check_name(name, f"the {kind}'s name")
        if id is not None:
            validation.check_name(id, "id")
        return RunRequest.Message(run_id=self.id, name=name, id=id)


class WorkflowEntity(Generic[E]):
    """An entity, as `workflow.entity` returns it. Its methods are those of `Entity`, and each takes effect once.

    A call that fails raises a `Failure` that is also a `RunFailed`. A call that would be a deadlock raises one that is
    also a `Conflict`.
    """

    def __init__(self, entity: type | str, key: str) -> None:
        self._address = EntityAddress(entity, key)
        self.name, self.key = self._address.id.name, key

    def __repr__(self) -> str:
        return f"<WorkflowEntity {self.name} {self.key!r}>"

    @overload
    def call(
        self,
        method: Callable[[E, In], Async[Out]],
        input: In,
        *,
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Step[Out]: ...
    @overload
    def call(
        self, method: Callable[[E], Async[Out]], *, id: str | None = None, timeout: Duration | None = None
    ) -> Step[Out]: ...
    @overload
    def call(
        self,
        method: str,
        input: Any = None,
        *,
        returns: type[Out],
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Step[Out]: ...
    @overload
    def call(
        self,
        method: str,
        input: Any = None,
        *,
        returns: Any = Any,
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Step[Any]: ...
    def call(
        self,
        method: Any,
        input: Any = None,
        *,
        returns: Any = Any,
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Any:
        """Make a step that calls a method, and returns its result. If the step is cancelled, the call goes on."""
        return self._call(self._address.call(method, input, id, None, returns), timeout)

    @overload
    def send(
        self,
        method: Callable[[E, In], Async[Out]],
        input: In,
        *,
        id: str | None = None,
        delay: Duration | None = None,
    ) -> Step[str]: ...
    @overload
    def send(
        self, method: Callable[[E], Async[Out]], *, id: str | None = None, delay: Duration | None = None
    ) -> Step[str]: ...
    @overload
    def send(
        self, method: str, input: Any = None, *, id: str | None = None, delay: Duration | None = None
    ) -> Step[str]: ...
    def send(
        self, method: Any, input: Any = None, *, id: str | None = None, delay: Duration | None = None
    ) -> Any:
        """Make a step that stores a call and returns the id of its run, without waiting for the call."""
        call = self._address.call(method, input, id, delay)
        request = RunRequest(send_to_entity=call.message)
        return _step(f"send {self._name_of(call)}", request, call.input, PLAIN, call.input_codec)

    def delete(self, *, id: str | None = None, timeout: Duration | None = None) -> Step[None]:
        """Make a step that deletes the state, once the earlier calls have ended."""
        return self._call(self._address.deletion(id), timeout)

    def state(self) -> Step[E]:
        """Make a step that returns the state as last committed, without waiting for any call."""
        definition = self._address.definition
        output = PLAIN if definition is None else definition.state
        return _step(f"state of {self.name}", RunRequest(state_of=self._address.id), output=output)

    def _call(self, call: EntityCall, timeout: Duration | None) -> Step[Any]:
        request = RunRequest(call_entity=call.message)
        return _within(
            timeout,
            lambda: _step(self._name_of(call), request, call.input, call.output_codec, call.input_codec),
        )

    def _name_of(self, call: EntityCall) -> str:
        return f"{self.name}.{run_requests.method_of(call.message)}"


def _step(
    name: str,
    request: RunRequest,
    input: Packed = _NO_INPUT,
    output: Codec = PLAIN,
    input_codec: Codec = PLAIN,
) -> calls.Step:
    return current("a handle on a run or an entity").steps.request(name, request, input, output, input_codec)


def _within(timeout: Duration | None, make_step: Callable[[], calls.Step]) -> Step[Any]:
    """Make the step. After `timeout`, awaiting it raises `TimeoutError`, and the other run goes on."""
    if timeout is None:
        return make_step()
    validation.check_seconds(limit := seconds(timeout, "timeout"), "timeout")
    return asyncio.wait_for(make_step(), limit)
