"""`EntityDefinition`: a class that was registered with `@app.entity`."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from functools import cached_property
from types import MethodType
from typing import Any, NoReturn

from perdure._definitions.arguments import Duration, names, optional_seconds
from perdure._definitions.handler import Handler
from perdure._definitions.signature import Signature
from perdure._payloads.codec import Codec
from perdure._shared import run_requests, validation
from perdure._shared.errors import InvalidRequest, UnfitInput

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
