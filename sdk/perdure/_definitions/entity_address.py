"""How a client or a workflow names an entity and its methods, and encodes a call of one."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from perdure._definitions.arguments import Duration, optional_seconds
from perdure._definitions.entity import definition_of, name_of
from perdure._definitions.entity_state import EntityState
from perdure._payloads.codec import PLAIN, Codec, Packed, codec_for
from perdure._shared import validation
from perdure._shared.errors import InvalidRequest
from perdure.v1 import run_request_pb2 as wire


class EntityCall(NamedTuple):
    """A call that is ready to be sent, and the codecs of its input and its result."""

    message: wire.EntityCall
    input: Packed = Packed("")
    input_codec: Codec = PLAIN
    output_codec: Codec = PLAIN


class EntityAddress:
    """One entity, as a caller names it: by its class or its name, and its key."""

    def __init__(self, entity: type | str, key: str) -> None:
        self.definition = definition_of(entity)
        validation.check_name(key, "the entity's key")
        self.id = wire.EntityId(name=name_of(entity), key=key)

    def call(
        self,
        method: Callable[..., Any] | str,
        input: Any,
        id: str | None,
        delay: Duration | None,
        returns: Any = Any,
    ) -> EntityCall:
        """Check a call as far as the caller can, and encode its input."""
        name = self._method_name(method)
        message = self._message(id, method=name, delay_seconds=optional_seconds(delay, "delay"))
        if self.definition is None:
            packed = Packed("") if input is None else PLAIN.pack(input, "input")
            return EntityCall(message, packed, output_codec=codec_for(returns))

        signature, message.method_exists = self.definition.signature(name), True
        try:
            if input is not None and not signature.takes_input:
                raise InvalidRequest("it takes no input")
            packed = signature.pack_input(input)
            packed.check_size("input")
            if type(input) is not signature.input.type:
                signature.bind(packed.json, None, packed.hints)
        except InvalidRequest as error:
            raise InvalidRequest(f"{self.id.name}.{name}: {error}") from None
        return EntityCall(
            message, packed, signature.input, signature.output if returns is Any else codec_for(returns)
        )

    def deletion(self, id: str | None) -> EntityCall:
        return EntityCall(self._message(id, delete=True))

    def read_state(self, stored: Packed) -> Any:
        if self.definition is None:
            return PLAIN.decode(stored.json or "{}", "state")
        try:
            return EntityState(self.definition.state, stored, self.definition.retired_fields).value
        except InvalidRequest as error:
            raise InvalidRequest(f"entity {self.id.name} {self.id.key!r} {error}") from None

    def _message(self, id: str | None, **fields: Any) -> wire.EntityCall:
        if id is not None:
            validation.check_name(id, "id")
        message = wire.EntityCall(entity=self.id, id=id, **fields)
        validation.check_seconds(message.delay_seconds, "delay", zero_allowed=True)
        return message

    def _method_name(self, method: Callable[..., Any] | str) -> str:
        if isinstance(method, str):
            validation.check_name(method, "method")
            return method
        if inspect.ismethod(method):
            raise InvalidRequest(
                f"name the method by its class, as {method.__qualname__}, and not by an instance"
            )
        if not inspect.isfunction(method):
            raise InvalidRequest(
                f"method must be a name, or a method such as Cart.add, not {type(method).__name__}"
            )
        if self.definition is not None and getattr(self.definition.cls, method.__name__, None) is not method:
            self.definition.refuse_method(method.__qualname__)
        return method.__name__
