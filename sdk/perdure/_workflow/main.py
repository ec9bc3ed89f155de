"""A workflow instance's main task, which reads the input and calls the function or the entity's method."""

from collections.abc import Callable
from typing import Any

from perdure._definitions.entity import EntityDefinition
from perdure._definitions.entity_state import EntityState
from perdure._payloads.codec import Packed
from perdure._shared.errors import InvalidRequest, UnfitInput
from perdure._workflow.state import WorkflowState
from perdure.v1.workflow_pb2 import EntityStart


async def main(state: WorkflowState, input: Packed, call: EntityStart) -> Any:
    function, method = state.handler.fn, call.method
    if isinstance(state.handler, EntityDefinition):
        function = await _method_of(state.handler, call, state)

    signature = state.signature
    if method and input.json not in ("", "null") and not signature.takes_input:
        raise UnfitInput(f"method {method!r} takes no input")
    args, kwargs = signature.bind(input.json, None, input.hints, rules=state.rules)
    if input.json and signature.takes_input:
        value = next(iter([*args, *kwargs.values()]))
        await state.refuse_renamed_fields("its input", "", signature.input, input, value)
        state.keep_defaults(signature.input, input, value)
    return await function(*args, **kwargs)


async def _method_of(entity: EntityDefinition, call: EntityStart, state: WorkflowState) -> Callable[..., Any]:
    """Return the method, bound to an instance that has the stored state. Stall if this class does not fit the call."""
    if not call.method:
        raise UnfitInput(
            f"{entity.name!r} is an entity, so it can't be started as a workflow; call it instead"
        )
    if call.method_exists and call.method not in entity.methods:
        state.stall(
            f"has no method {call.method!r}, which the caller's class has; deploy it, or cancel the call"
        )
    else:
        state.signature = entity.signature(call.method)
        _read_state(entity, Packed(call.state_json or "{}", call.state_hints), state)
    if state.stall_reason is not None:
        await state.loop.create_future()

    assert state.entity is not None
    bound: Callable[..., Any] = getattr(state.entity.value, call.method)
    return bound


def _read_state(entity: EntityDefinition, stored: Packed, state: WorkflowState) -> None:
    try:
        state.entity = EntityState(entity.state, stored, entity.retired_fields)
    except InvalidRequest as error:
        state.stall(str(error))
    else:
        state.keep_defaults(entity.state, stored, state.entity.value, is_state=True)
