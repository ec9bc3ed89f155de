"""What a type annotation allows at each position in a value, worked out once from pydantic's core schema."""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import pydantic
import pydantic_core

Schema = dict[str, Any]

_VALIDATORS = {"function-before", "function-after", "function-wrap"}
_WRAPPERS = {*_VALIDATORS, "default", "nullable", "custom-error"}
_KIND_OF_SCHEMA = {
    **dict.fromkeys(["list", "deque", "set", "frozenset", "tuple", "named-tuple", "call"], "sequence"),
    **dict.fromkeys(["dict", "frozendict", "ordered-dict", "counter"], "mapping"),
    **dict.fromkeys(["model", "dataclass", "typed-dict"], "record"),
    **dict.fromkeys(["union", "tagged-union"], "union"),
    **dict.fromkeys(["none", "bool", "int", "float", "str"], "plain"),
    "any": "any",
}
_CONSTANT_FACTORIES = (
    None,
    list,
    dict,
    set,
    frozenset,
    tuple,
    str,
    bytes,
    int,
    float,
    bool,
    deque,
    Counter,
    OrderedDict,
)
# The keys of a core schema that `parts` does not descend into, since nothing under them is used to read JSON.
_NOT_SCHEMAS = {
    "metadata",
    "default",
    "expected",
    "members",
    "serialization",
    "computed_fields",
    "python_schema",
}


class Field(NamedTuple):
    """One field of a record."""

    node: "Node"
    # The JSON keys from which the field may be read, in order of preference.
    keys: tuple[str, ...]
    is_required: bool
    may_be_left_out: bool = False


class Annotation:
    """A type annotation, with cached facts about it. An annotation that pydantic can't use raises `TypeError`."""

    def __init__(self, annotation: Any) -> None:
        try:
            self.adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(annotation)
        except pydantic.PydanticUserError as error:
            raise TypeError(str(error)) from None
        self._nodes: dict[int, Node] = {}
        # The annotation, if it is just one of the classes whose values are written as they are.
        self.scalar_type = next((each for each in (int, str, bool) if annotation is each), None)

    def node(self, schema: Schema | None, config: Any) -> "Node":
        schema = schema or _ANY_SCHEMA
        if id(schema) not in self._nodes:
            self._nodes[id(schema)] = Node(self, schema, config)
        return self._nodes[id(schema)]

    @cached_property
    def _schema(self) -> Schema:
        # A model may put off building its schema until it is first used.
        self.adapter.rebuild()
        return dict(self.adapter.core_schema)

    @cached_property
    def definitions(self) -> dict[str, Schema]:
        return {each["ref"]: each for each in self._schema.get("definitions", ())}

    @cached_property
    def root(self) -> "Node":
        return self.node(
            self._schema["schema"] if self._schema["type"] == "definitions" else self._schema, None
        )

    def parts(self, start: Schema, stop_at: Any = lambda _: False) -> Iterator[Schema]:
        """Yield each schema within `start` once. Skip the classes for which `stop_at` returns true."""
        unvisited: list[Any] = [start]
        seen = set()
        while unvisited:
            part = unvisited.pop()
            if isinstance(part, list | tuple):
                unvisited += part
            elif isinstance(part, dict) and id(part) not in seen:
                seen.add(id(part))
                if not isinstance(part.get("type"), str):
                    unvisited += part.values()
                elif "ref" not in part or not stop_at(_class_within(part)):
                    yield part
                    unvisited += [inner for key, inner in part.items() if key not in _NOT_SCHEMAS]
                    unvisited.append(self.definitions.get(part.get("schema_ref", "")))

    @cached_property
    def _all_parts(self) -> list[Schema]:
        return list(self.parts(self.root.schema))

    @cached_property
    def classes(self) -> list[type]:
        """The models, dataclasses, named tuples and enums that the annotation names."""
        return list(dict.fromkeys(filter(None, map(_class_of, self._all_parts))))

    @cached_property
    def runs_code(self) -> bool:
        """Whether a validator, a serializer or a setting affects how a value is written or read."""
        return any(map(_runs_code, self._all_parts))

    @cached_property
    def runs_code_outside_classes(self) -> bool:
        return any(map(_runs_code, self.parts(self.root.schema, _is_record_class)))

    @cached_property
    def may_change_plain_values(self) -> bool:
        return self.runs_code_outside_classes or self.root.has_unions

    @cached_property
    def root_class_runs_code(self) -> bool:
        """Like `runs_code`, but only for the annotation's own class, and not for the classes in its fields."""
        parts = self.parts(self.root.schema, lambda cls: _is_record_class(cls) and cls is not self.root.cls)
        return any(map(_runs_code, parts))

    @cached_property
    def has_serializers(self) -> bool:
        """Whether the annotation has a serializer.

        A serializer inside a pydantic class does not count, since it applies even when no annotation is used.
        """
        parts = self.parts(self.root.schema, lambda cls: hasattr(cls, "__pydantic_serializer__"))
        return any(map(_has_serializer, parts))

    @cached_property
    def has_any(self) -> bool:
        """Whether the annotation names a class, and also contains `Any` or a class that allows extra fields."""
        return bool(self.classes) and any(
            part["type"] == "any" or part.get("config", {}).get("extra_fields_behavior") == "allow"
            for part in self._all_parts
        )

    @cached_property
    def has_default_factories(self) -> bool:
        private = (getattr(cls, "__private_attributes__", {}).values() for cls in self.classes)
        factories = [
            *(part.get("default_factory") for part in self._all_parts),
            *(attribute.default_factory for attributes in private for attribute in attributes),
        ]
        return any(getattr(each, "__origin__", each) not in _CONSTANT_FACTORIES for each in factories)


@lru_cache(maxsize=1024)
def annotation_of(cls: type) -> Annotation | None:
    """Return the `Annotation` for a class, or None if pydantic can't read the class."""
    try:
        annotation = Annotation(cls)
        _ = annotation.root
    except (TypeError, NameError, pydantic.PydanticUserError):
        return None
    return annotation


class Node:
    """One position in an annotation, such as a field or a list's items.

    Its `kind` is "plain" (a JSON scalar), "sequence", "mapping", "record" (a model, dataclass or `TypedDict`),
    "union", "any" or "other".
    """

    def __init__(self, annotation: Annotation, schema: Schema, config: Any) -> None:
        self.annotation, self.schema = annotation, schema
        layers = [schema]
        while (inner := self._unwrapped(layers[-1])) is not None:
            layers.append(inner)
        bare = layers[-1]
        # `layers` goes from the outermost wrapper to the bare type. A class's own validators are inside the
        # layer that has the `ref` key. Validators outside that layer belong to this position, as in
        # `Annotated[Order, AfterValidator(...)]`.
        own = next((each for each in reversed(layers) if "ref" in each), bare) if _class_of(bare) else bare
        self._own_schema = own
        self.has_validators = any(each["type"] in _VALIDATORS for each in layers[: layers.index(own)])

        self._bare, self._config = bare, bare.get("config", config)
        self.kind = _KIND_OF_SCHEMA.get(bare["type"], "other")
        self.cls = _class_of(bare)
        self.is_root_model = bool(bare.get("root_model"))
        self._validators: dict[int, pydantic_core.SchemaValidator] = {}

    def _unwrapped(self, schema: Schema) -> Schema | None:
        match schema["type"]:
            case "definition-ref":
                return self.annotation.definitions[schema["schema_ref"]]
            case "json-or-python":
                return schema.get("json_schema")
            # Pydantic reads a `Path` through a union of its own, which is not a choice between the user's types.
            case "lax-or-strict" if schema["lax_schema"]["type"] != "union":
                return schema.get("lax_schema")
        return schema["schema"] if schema["type"] in _WRAPPERS else None

    def _child(self, schema: Schema | None) -> "Node":
        return self.annotation.node(schema, self._config)

    def validate(self, data: Any) -> Any:
        """Read parsed JSON as pydantic would at this position."""
        return self._validate(self.schema, data)

    def validate_type(self, data: Any) -> Any:
        """Read parsed JSON without the validators that are attached to this position."""
        return self._validate(self._own_schema, data)

    def validate_in_reverse(self, data: Any) -> Any:
        """Read parsed JSON with this union's members reversed. The result differs only if two members fit equally."""
        return self._validate(self._reversed, data)

    @cached_property
    def _reversed(self) -> Schema:
        return {**self._bare, "choices": self._bare["choices"][::-1]}

    def _validate(self, schema: Any, data: Any) -> Any:
        if (validator := self._validators.get(id(schema))) is None:
            definitions: Any = list(self.annotation.definitions.values())
            whole = pydantic_core.core_schema.definitions_schema(schema, definitions)
            validator = self._validators[id(schema)] = pydantic_core.SchemaValidator(whole, self._config)
        return validator.validate_json(pydantic_core.to_json(data), by_alias=True, by_name=True)

    @cached_property
    def has_unions(self) -> bool:
        """Whether at or below this position there is a union whose members JSON does not tell apart."""
        parts = [
            self._child(part)
            for part in self.annotation.parts(self.schema)
            if part["type"] in _KIND_OF_SCHEMA
        ]
        return any(
            (node.kind == "union" and not all(member._is_json_scalar for member in node.members))
            or (node.kind == "mapping" and node.keys.kind == "union")
            for node in parts
        )

    @property
    def record_name(self) -> str:
        """The name of a record's class. Unlike `cls`, this works for a `TypedDict` too."""
        return str(getattr(self._bare.get("cls"), "__name__", ""))

    @cached_property
    def has_records(self) -> bool:
        """Whether there is a record at or below this position."""
        parts = self.annotation.parts(self.schema)
        return any(_KIND_OF_SCHEMA.get(part["type"]) == "record" for part in parts)

    @property
    def _is_json_scalar(self) -> bool:
        if self._bare["type"] == "literal":
            return all(type(each) in (str, int, bool, type(None)) for each in self._bare["expected"])
        return self.kind == "plain" and not self.has_validators

    @cached_property
    def members(self) -> list["Node"]:
        """A union's members, with nested unions flattened."""
        choices = self._bare["choices"]
        schemas = choices.values() if isinstance(choices, dict) else choices
        nodes = [self._child(each[0] if isinstance(each, tuple) else each) for each in schemas]
        flat = [member for node in nodes for member in (node.members if node.kind == "union" else [node])]
        # A tagged union lists a member once for each of its tags.
        return list({id(member._bare): member for member in flat}.values())

    @property
    def can_tie(self) -> bool:
        """Whether two members can fit equally well: this union is in pydantic's "smart" mode, with no discriminator."""
        return (self._bare["type"], self._bare.get("mode", "smart")) == ("union", "smart")

    @cached_property
    def _items(self) -> list["Node"]:
        if self._bare["type"] == "named-tuple":
            return [self._child(each["schema"]) for each in self._bare["fields"]]
        if self._bare["type"] == "call":
            return [
                self._child(each["schema"]) for each in self._bare["arguments_schema"]["arguments_schema"]
            ]
        items = self._bare.get("items_schema")
        return [self._child(each) for each in (items if isinstance(items, list) else [items])]

    def item(self, index: int) -> "Node":
        """Return the node of a sequence's item."""
        return self if self.kind == "any" else self._items[min(index, len(self._items) - 1)]

    @cached_property
    def keys(self) -> "Node":
        return self._child(self._bare.get("keys_schema"))

    @cached_property
    def values(self) -> "Node":
        """The node of a mapping's values, or of a model's extra fields."""
        return self._child(self._bare.get("values_schema") or self._body.get("extras_schema"))

    @property
    def _body(self) -> Schema:
        body = self._bare
        while body["type"] in ("model", "dataclass", *_VALIDATORS):
            body = body["schema"]
        return body

    @cached_property
    def fields(self) -> dict[str, Field]:
        if self.is_root_model:
            return {"root": Field(self._child(self._bare["schema"]), (), False)}

        found = self._body.get("fields", {})
        by_name = found if isinstance(found, dict) else {each["name"]: each for each in found}
        return {
            name: Field(
                self._child(field["schema"]),
                (*_aliases(field.get("validation_alias")), name),
                field["schema"]["type"] != "default"
                and field.get("required", True)
                and field.get("init", True),
                bool(field.get("serialization_exclude") or field.get("serialization_exclude_if")),
            )
            for name, field in by_name.items()
        }

    @cached_property
    def fields_with_records(self) -> list[tuple[str, Field]]:
        return [(name, field) for name, field in self.fields.items() if field.node.has_records]

    @cached_property
    def own_keys(self) -> set[str]:
        """The JSON keys that a record's fields read, and those that its computed fields write."""
        computed = (
            each.get("alias") or each["property_name"] for each in self._body.get("computed_fields", ())
        )
        return {*computed, *(key for field in self.fields.values() for key in field.keys)}

    @cached_property
    def has_own_serializer(self) -> bool:
        """Whether the record's class has a serializer of its own, which may write any keys."""
        return "serialization" in self._bare or "serialization" in self._own_schema


_ANY_SCHEMA: Schema = {"type": "any"}


def _aliases(alias: Any) -> list[str]:
    """Return the first key of each path in a validation alias."""
    if not isinstance(alias, list):
        return [alias] if alias else []
    return [path[0] for path in alias] if isinstance(alias[0], list) else [alias[0]]


def _class_of(schema: Schema) -> type | None:
    if schema["type"] in ("model", "dataclass", "named-tuple", "enum"):
        return schema.get("cls")
    # Before version 2.14, pydantic reads a named tuple by calling its class.
    return schema["function"] if schema["type"] == "call" and isinstance(schema["function"], type) else None


def _class_within(schema: Schema) -> type | None:
    while schema["type"] in _VALIDATORS:
        schema = schema["schema"]
    return _class_of(schema)


def _is_record_class(cls: type | None) -> bool:
    return hasattr(cls, "__pydantic_fields__") or hasattr(cls, "__dataclass_fields__")


def _has_serializer(schema: Schema) -> bool:
    if schema["type"] == "decimal" and schema.get("allow_inf_nan"):
        # With `allow_inf_nan`, pydantic writes an infinite decimal as a string, which is a serializer in effect.
        return True
    settings = schema.get("config", ())
    return (
        "serialization" in schema
        or schema["type"] == "json"
        or any(key.startswith("ser_json") for key in settings)
    )


def _runs_code(schema: Schema) -> bool:
    return (
        schema["type"].startswith("function-")
        or _has_serializer(schema)
        or schema.get("init") is False
        or any(
            map(schema.get, ("post_init", "custom_init", "serialization_exclude", "serialization_exclude_if"))
        )
    )
