"""Matches the shape that was sent with the classes and union members that the reader's annotation allows."""

from collections.abc import Iterator
from datetime import datetime, time
from functools import lru_cache
from typing import Any

import pydantic

from perdure._payloads import comparing, shapes
from perdure._payloads.annotations import Node, annotation_of
from perdure._payloads.errors import PayloadError
from perdure._payloads.shapes import JSON, SEQUENCES, Shape, shape_of, shape_of_type

# Stands for missing JSON, as when a serializer has moved a part, and for a value that could not be read.
ABSENT: Any = object()


def try_read(read: Any, data: Any) -> Any:
    """Return `read(data)`, or ABSENT if the data is invalid."""
    try:
        return read(data)
    except ValueError:
        return ABSENT


def is_like(value: Any, shape: Shape, data: Any) -> bool:
    """Return whether the value has the type that was sent. The types of its parts are not checked."""
    if shape is JSON:
        return type(value) is type(data) or (isinstance(value, dict) and isinstance(data, dict))
    if shape.kind == "record":
        return has_name_of(shape, type(value))
    return shape_of(value)[:2] == shape[:2]


def is_as_sent(value: Any, shape: Shape, data: Any) -> bool:
    return is_like(value, shape, data) and shape_of(value).place == shape.place


def has_name_of(shape: Shape, cls: type) -> bool:
    """Return whether `cls` has the class name that was sent.

    Modules are not compared, since a script is `__main__` to the sender but has another name in the worker.
    """
    return shape.name in (cls.__name__, shapes.generic_origin(cls).__name__)


def is_base_of(shape: Shape, cls: type) -> bool:
    return cls.__name__ in shape.bases or cls is pydantic.BaseModel


def is_subclass_of(shape: Shape, cls: type) -> bool:
    if shape.name == cls.__name__:
        # A subclass may have the name of its base.
        return shape_of_type(cls).bases.count(shape.name) < shape.bases.count(shape.name)
    return is_base_of(shape, cls)


def _closest(classes: list[type], shape: Shape) -> list[type]:
    """Return, of the classes with the name that was sent, those whose qualified name matches best."""

    def likeness(cls: type) -> tuple[bool, bool, bool]:
        own = shape_of_type(cls)
        return own.place == shape.place, own.name == shape.name, shape.place.endswith(f".{cls.__qualname__}")

    named = [cls for cls in classes if has_name_of(shape, cls)]
    best = max(map(likeness, named), default=None)
    return [cls for cls in named if likeness(cls) == best]


@lru_cache(maxsize=1024)
def members_named(union: Node, shape: Shape) -> list[Node]:
    classes = _closest([member.cls for member in union.members if member.cls], shape)
    return [member for member in union.members if member.cls in classes]


def may_hold(member: Node, value: Any) -> bool:
    if member.cls is not None:
        return type(value) is member.cls
    if isinstance(value, dict):
        return member.kind in ("mapping", "record", "any")
    if shape_of(value).kind in SEQUENCES:
        return member.kind in ("sequence", "any")
    return isinstance(value, datetime | time) and member.kind == "other"


def refuse_tie(value: Any, data: Any, union: Node) -> None:
    """Raise `PayloadError` if only the order of the union's members decided which class the data became."""
    if not union.can_tie or sum(_may_fit(member, data) for member in union.members) < 2:
        return

    other = try_read(union.validate_in_reverse, data)
    for first, second in zip(records_in(value), records_in(other), strict=False):
        if first is not second:
            raise PayloadError(
                f"it fits both {first.__name__} and {second.__name__}, and nothing says which was meant; "
                "send an instance of one, or give each class a Literal field of its own"
            )


def _may_fit(member: Node, data: Any) -> bool:
    """Return False if the data surely does not fit the member. This spares most values a second validation."""
    if member.kind != "record" or member.is_root_model:
        return member.kind in ("record", "sequence", "mapping")
    if not isinstance(data, dict):
        return False
    required = (field.keys for field in member.fields.values() if field.is_required)
    return member.annotation.runs_code or all(any(key in data for key in keys) for keys in required)


def records_in(value: Any) -> list[type]:
    return [cls for cls in comparing.types_in(value) if shape_of_type(cls).kind == "record"]


def refuse_several_types(data: Any, union: Node) -> None:
    if isinstance(data, str | list):
        read = (try_read(member.validate, data) for member in union.members)
        types = {type(each) for each in read if each is not ABSENT and comparing.is_same_in_json(each, data)}
        if len(types) > 1:
            names = " and ".join(sorted(each.__name__ for each in types))
            raise PayloadError(f"it fits both {names}, and nothing says which was meant; ask for one of them")


def _subclasses(cls: Any) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def as_subclass(value: Any, data: Any, base: type, shape: Shape) -> tuple[Any, Node]:
    """Return the value as the subclass of `base` that was sent, and that subclass's node."""
    advice = f"name {shape.name} in the annotation, or convert it to {base.__name__}"
    found = _closest(list(dict.fromkeys(_subclasses(base))), shape)
    # A class that was defined twice, as in a notebook, counts as its latest definition.
    is_one_class = len({shape_of_type(cls).place for cls in found}) == 1
    if not is_one_class or (annotation := annotation_of(found[-1])) is None:
        raise PayloadError(
            f"this {shape.name} would arrive as {base.__name__}, since the reader lacks that class; {advice}"
        )

    node = annotation.root
    if type(value) is node.cls:
        return value, node
    for name, _ in shape.fields if not node.is_root_model else ():
        keys = node.fields[name].keys if name in node.fields else (name,)
        if not (isinstance(data, dict) and any(key in data for key in keys)):
            raise PayloadError(
                f"this {shape.name} would arrive as {base.__name__}, without its field {name!r}; {advice}"
            )
    if (value := try_read(node.validate, data)) is ABSENT:
        raise PayloadError(f"it was sent as {shape.name}, but does not fit the reader's {shape.name}")
    return value, node
