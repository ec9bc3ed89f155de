"""Finds where a value that was read back differs from the one that was sent."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, time
from decimal import Decimal
from typing import Any, NamedTuple

import pydantic
import pydantic_core

from perdure._payloads.shapes import SEQUENCES, generic_origin, shape_of

_NUMBERS = (int, float, Decimal)
_SCALARS = (str, bytes, *_NUMBERS, type(None))
# The comparison stops at this depth, since a private attribute may refer back to the object that it belongs to.
_DEEPEST = 120


class Difference(NamedTuple):
    """Where two values differ. `keys` is the path from the whole value."""

    keys: tuple[object, ...]
    # The class of the innermost model or dataclass around the difference, and its attribute that differs.
    owner: type | None
    attribute: str


def why_lost(class_name: str, attribute: str) -> str:
    if attribute.startswith("_"):
        return f"a private attribute of {class_name} is not sent, so it would be lost; make it a field"
    return (
        f"{class_name} would not read it back as it is; make sure that it is a field that is always written, "
        "and that its serializer and validators undo each other"
    )


def types_in(value: Any) -> list[type]:
    """Return the type of a value, and the types of everything in its containers. Records are not looked into."""
    kind = shape_of(value).kind
    members = value.values() if kind == "mapping" else value if kind in SEQUENCES else ()
    return [type(value), *(cls for member in members for cls in types_in(member))]


def is_same_in_json(first: Any, second: Any) -> bool:
    return bool(_json(first) == _json(second))


def _json(value: Any) -> Any:
    if isinstance(value, pydantic.BaseModel):
        # Unset fields are left out, since a default such as a new id may differ each time.
        return value.model_dump(mode="json", exclude_unset=True, warnings=False)
    try:
        return pydantic_core.to_jsonable_python(value)
    except ValueError:
        return repr(value)


class Comparison:
    """Compares a sent value with what was read back.

    Unless it is `strict`, it allows the conversions that an annotation asks for, such as from a dict to a model.
    """

    def __init__(self, *, strict: bool = False) -> None:
        self._strict = strict

    def differences(self, sent: Any, got: Any) -> list[Difference]:
        return list(self._compare(sent, got, Difference((), None, ""), is_converted=False))

    def _compare(self, sent: Any, got: Any, at: Difference, *, is_converted: bool) -> Iterator[Difference]:
        """Yield the differences at or below `at`.

        `is_converted` means that the annotation converted an enclosing value to or from a record, as from a
        dict to a model. Differences are then ignored, except inside nested records that kept their class.
        """
        if sent is got or len(at.keys) > _DEEPEST:
            return
        kind, got_kind = shape_of(sent).kind, shape_of(got).kind

        parts: Iterable[tuple[object, Any, Any]] = ()
        is_same = True
        if kind == "record" and generic_origin(type(sent)) is generic_origin(type(got)):
            for name, first, second in _attributes(sent, got):
                if not (type(first) is type(second) and type(first) in _SCALARS and first == second):
                    place = Difference((*at.keys, name), type(sent), name)
                    yield from self._compare(first, second, place, is_converted=False)
        elif "record" in (kind, got_kind):
            if self._strict or sent is None or got is None:
                is_same = False
            else:
                is_converted, read = True, _by_name(got)
                parts = [(name, each, read[name]) for name, each in _by_name(sent).items() if name in read]
        elif kind == got_kind == "mapping":
            # Match items by key if possible, since a TypedDict reorders its keys. Otherwise the annotation
            # has converted the keys, so match by position.
            if sent.keys() == got.keys():
                parts = ((key, sent[key], got[key]) for key in sent)
            elif is_same := len(sent) == len(got):
                parts = (
                    (pair[0], pair, other) for pair, other in zip(sent.items(), got.items(), strict=True)
                )
        elif kind in SEQUENCES and got_kind in SEQUENCES:
            if "set" in kind or "set" in got_kind:
                is_same = self._is_same_set(sent, got)
            elif is_same := len(sent) == len(got):
                parts = zip(range(len(sent)), sent, got, strict=True)
        else:
            is_same = self._is_same_leaf(sent, got)

        if not is_same and not is_converted:
            yield at
        for key, first, second in parts:
            if not (type(first) is type(second) and type(first) in _SCALARS and first == second):
                place = Difference((*at.keys, key), at.owner, at.attribute)
                yield from self._compare(first, second, place, is_converted=is_converted)

    def _is_same_set(self, sent: Iterable[Any], got: Iterable[Any]) -> bool:
        try:
            if set(sent) == set(got):
                return True
        except TypeError:
            pass
        return not self._strict and {repr(_json(each)) for each in sent} == {
            repr(_json(each)) for each in got
        }

    def _is_same_leaf(self, sent: Any, got: Any) -> bool:
        if isinstance(sent, datetime | time) and isinstance(got, datetime | time):
            return _clock_and_zone(sent) == _clock_and_zone(got)
        if isinstance(sent, _NUMBERS) and isinstance(got, _NUMBERS):
            return bool(sent == got) or str(sent) == str(got)
        if type(sent) is type(got) or sent is None or got is None or self._strict:
            return _is_equal(sent, got)
        # The annotation has parsed a plain value, such as a string for a date, or it asks for another type.
        return (
            isinstance(sent, str | int | float) and type(got) not in (str, int, float)
        ) or is_same_in_json(sent, got)


def _clock_and_zone(value: datetime | time) -> tuple[Any, ...]:
    zone = None if hasattr(value.tzinfo, "localize") else getattr(value.tzinfo, "key", None)
    return value.replace(tzinfo=None), value.fold, value.utcoffset(), zone


def _is_equal(sent: Any, got: Any) -> bool:
    if type(sent) is type(got) and sent.__eq__(got) is NotImplemented and shape_of(sent).kind == "other":
        # The class has no `__eq__`, as with a lock, so only the objects' simple attributes can be compared.
        return _scalar_attributes(sent) == _scalar_attributes(got)
    try:
        return bool(sent == got)
    except (TypeError, ValueError):
        # An array's `==` gives an array, which has no truth value.
        return repr(sent) == repr(got)


def _scalar_attributes(value: Any) -> dict[str, Any]:
    return {name: each for name, each in getattr(value, "__dict__", {}).items() if type(each) in _SCALARS}


def _by_name(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, pydantic.BaseModel):
        return {name: getattr(value, name, None) for name in type(value).model_fields} | (
            value.model_extra or {}
        )
    if shape_of(value).kind == "record":
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return value if isinstance(value, Mapping) else {}


def _attributes(sent: Any, got: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield (name, sent value, read value) for each field of two instances of one class.

    A model's private attributes, and those that a dataclass's `__post_init__` sets, are included.
    """
    first, second = dict(_by_name(sent)), dict(_by_name(got))
    if isinstance(sent, pydantic.BaseModel):
        first |= sent.__pydantic_private__ or {}
        second |= got.__pydantic_private__ or {}
    elif hasattr(sent, "__post_init__"):
        own = getattr(sent, "__dict__", {})
        second |= {name: each for name, each in getattr(got, "__dict__", {}).items() if name in own}
        first |= {name: own[name] for name in second if name in own}
    return ((name, each, second.get(name)) for name, each in first.items())
