"""`EntityDefinition`: a class that was registered with `@app.entity`, and how a caller names it and its methods."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from functools import cached_property
from types import MethodType
from typing import Any, NamedTuple, NoReturn

from perdure._definitions.arguments import Duration, names, optional_seconds
from perdure._definitions.entity_state import EntityState
from perdure._definitions.handler import Handler
from perdure._definitions.signature import Signature
from perdure._payloads.codec import PLAIN, Codec, Packed, codec_for
from perdure._shared import run_requests, validation
from perdure._shared.errors import InvalidRequest, UnfitInput
from perdure.v1 import run_request_pb2 as wire

# The attribute of a registered class that has its definition.
_DEFINITION = "__perdure_entity__"


class EntityDefinition(Handler[Any, Any]):
    """To a worker, an entity is one workflow. Each call of it says which method to run."""

    def __init__(
        self,
        cls: type,
        *,
        name: str | None = None,
        idle_ttl: Duration | None = None,
        retired_fields: Iterable[str] = (),
    ) -> None:
        if isinstance(cls, str):
            raise TypeError(f"give an entity's name by keyword: @app.entity(name={cls!r})")
        if not (isinstance(cls, type) and (dataclasses.is_dataclass(cls) or hasattr(cls, "model_fields"))):
            raise TypeError(
                f"an entity must be a pydantic model or a dataclass, whose fields are its state, and {cls!r} is "
                "neither; put @app.entity above @dataclass"
            )
        self.cls, self.entity_name = cls, cls.__name__ if name is None else name
        run_requests.check_entity_name(self.entity_name)
        self.idle_ttl = optional_seconds(idle_ttl, "idle_ttl")
        if self.idle_ttl is not None:
            validation.check_seconds(self.idle_ttl, "idle_ttl")
        self.retired_fields = frozenset(names(retired_fields, "retired_fields"))
        _check_fields(cls)

        async def stand_in() -> None:
            """A call runs one of the methods instead."""

        stand_in.__module__, stand_in.__qualname__ = cls.__module__, cls.__qualname__
        super().__init__(stand_in, name=run_requests.entity_handler(self.entity_name), is_workflow=True)
        self.methods = {
            method: _signature_of(function, f"{self.entity_name}.{method}")
            for method in dir(cls)
            if not method.startswith("_")
            and inspect.iscoroutinefunction(function := inspect.getattr_static(cls, method, None))
        }
        if not self.methods:
            raise TypeError(
                f"entity {self.entity_name!r} has no method to call; each must be a public async def"
            )
        setattr(cls, _DEFINITION, self)

    @cached_property
    def state(self) -> Codec:
        return Codec(self.cls)

    def signature(self, method: str) -> Signature:
        if method not in self.methods:
            self.refuse_method(method)
        return self.methods[method]

    def refuse_method(self, method: str) -> NoReturn:
        raise UnfitInput(
            f"entity {self.entity_name!r} has no method {method!r} that can be called; "
            f"its public async methods are {', '.join(self.methods)}"
        )

    def _read_annotations(self) -> None:
        _ = self.state, [(each.input, each.output) for each in self.methods.values()]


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


def definition_of(entity: type | str) -> EntityDefinition | None:
    """Return the definition of an entity's class, or None for a name. A subclass does not inherit it."""
    if isinstance(entity, str):
        run_requests.check_entity_name(entity)
        return None
    definition: EntityDefinition | None = vars(entity).get(_DEFINITION) if isinstance(entity, type) else None
    if definition is None:
        raise InvalidRequest(
            f"{entity!r} is not an entity: give a class that has @app.entity, or an entity's name"
        )
    return definition


def name_of(entity: type | str) -> str:
    definition = definition_of(entity)
    return str(entity) if definition is None else definition.entity_name


def _signature_of(function: Callable[..., Any], name: str) -> Signature:
    parameters = inspect.signature(function).parameters.values()
    required = [
        each for each in parameters if each.default is each.empty and each.kind is not each.VAR_KEYWORD
    ]
    if not parameters:
        raise TypeError(f"{name} needs self as its first parameter")
    if sum(each.kind is not each.VAR_POSITIONAL for each in required) > 2:
        raise TypeError(f"{name} may take only one input; put several values in one model, dataclass or dict")
    signature = Signature(MethodType(function, object()), name)
    if signature.takes_context:
        raise TypeError(f"{name} is workflow code, so it takes no Context; use perdure.workflow instead")
    return signature


def _check_fields(cls: Any) -> None:
    class_name = cls.__name__
    if dataclasses.is_dataclass(cls):
        is_frozen = cls.__dataclass_params__.frozen  # type: ignore[union-attr]
        required = [
            each.name
            for each in dataclasses.fields(cls)
            if each.init and each.default is each.default_factory is dataclasses.MISSING
        ]
        annotated = {*cls.__dataclass_fields__, *cls.__annotations__}
        for name, value in vars(cls).items():
            if isinstance(value, list | dict | set) and name not in annotated and name[:2] != "__":
                raise TypeError(
                    f"{class_name}.{name} has no annotation, so it is not a field, and all keys would share it; "
                    "give it one, which for a constant is ClassVar"
                )
    else:
        is_frozen = cls.model_config.get("frozen")
        required = [name for name, field in cls.model_fields.items() if field.is_required()]
    if required:
        raise TypeError(
            f"the field {required[0]!r} of {class_name} needs a default, with which a new entity begins"
        )
    if is_frozen:
        raise TypeError(f"{class_name} is frozen, so its methods could not change its state")
