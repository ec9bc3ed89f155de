"""A workflow instance's main task, which reads the input and calls the function or the entity's method."""

from collections.abc import Callable
from typing import Any

from perdure._definitions.entity import EntityDefinition
from perdure._payloads.codec import Packed
from perdure._shared.errors import InvalidRequest
from perdure._workflow.state import WorkflowState


async def main(state: WorkflowState, input: Packed, method: str, entity_state: Packed) -> Any:
    function = state.handler.fn
    if isinstance(state.handler, EntityDefinition):
        function = await _method_of(state.handler, method, entity_state, state)

    signature = state.signature
    if method and input.json not in ("", "null") and not signature.takes_input:
        raise InvalidRequest(f"method {method!r} takes no input")
    args, kwargs = signature.bind(input.json, None, input.hints, rules=state.rules)
    if input.json and signature.takes_input:
        value = next(iter([*args, *kwargs.values()]))
        await state.refuse_renamed_fields("its input", "", signature.input, input, value)
        state.keep_defaults(signature.input, input, value)
    return await function(*args, **kwargs)


async def _method_of(
    entity: EntityDefinition, method: str, stored: Packed, state: WorkflowState
) -> Callable[..., Any]:
    """Return the method, bound to an instance that has the stored state. Stall if that state does not fit."""
    if not method:
        raise InvalidRequest(
            f"{entity.name!r} is an entity, so it can't be started as a workflow; call it instead"
        )
    state.signature = entity.signature(method)

    stored = stored if stored.json else Packed("{}")
    try:
        state.entity = entity.read_state(stored)
    except InvalidRequest as error:
        state.stall(str(error))
    else:
        state.keep_defaults(entity.state, stored, state.entity, is_state=True)
    if state.stall_reason is not None:
        await state.loop.create_future()

    bound: Callable[..., Any] = getattr(state.entity, method)
    return bound
