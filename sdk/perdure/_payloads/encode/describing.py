"""Walks once over a value that is to be sent, to find its shapes and any part that pydantic would silently alter."""

import dataclasses
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, time
from decimal import Decimal
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import pydantic
import pydantic_core

from perdure._payloads import shapes
from perdure._payloads.annotations import Annotation, annotation_of
from perdure._payloads.blob import Blob
from perdure._payloads.encode import writing
from perdure._payloads.errors import PayloadError
from perdure._payloads.shapes import UNKNOWN_ZONE, Shape
from perdure._shared.limits import PAYLOAD_DEPTH

SECRETS = (pydantic.SecretStr, pydantic.SecretBytes, pydantic.Secret)

_SURROGATE = re.compile("[\ud800-\udfff]")
# Python refuses to read an integer of more than 4,300 digits.
_LONGEST_INTEGER_BITS = 14_000
_PLAIN_SCALARS = {"json", "bool", "int", "float", "str"}

# Field names, by the qualified name of their class (`Shape.place`).
FieldsByClass = Mapping[str, Iterable[str]]


class PossibleLoss(PayloadError):
    """A part of a value that would not be read back as it is, unless a custom serializer handles it."""


class RecordClass(NamedTuple):
    """The facts about a model or dataclass that `Description` needs."""

    is_model: bool
    written: tuple[str, ...]
    excluded: tuple[str, ...]
    aliases_read_back: bool
    runs_code: bool


@lru_cache(maxsize=1024)
def record_class(cls: Any) -> RecordClass:
    declared = getattr(cls, "__pydantic_fields__", {})
    names = (
        declared if issubclass(cls, pydantic.BaseModel) else [each.name for each in dataclasses.fields(cls)]
    )
    excluded = tuple(name for name, field in declared.items() if field.exclude)
    annotation = annotation_of(cls)
    return RecordClass(
        is_model=issubclass(cls, pydantic.BaseModel),
        written=tuple(name for name in names if name not in excluded),
        excluded=excluded,
        # A field that is written under one name and read under another would be lost.
        aliases_read_back=all(
            field.serialization_alias in (None, name, field.validation_alias)
            for name, field in declared.items()
        ),
        runs_code=annotation is not None and annotation.root_class_runs_code,
    )


def is_plain_scalar(value: Any) -> bool:
    """Return True for the common values that JSON describes fully, and that need no check."""
    cls = type(value)
    if cls is int:
        return bool(value.bit_length() <= _LONGEST_INTEGER_BITS)
    if cls is float:
        return math.isfinite(value)
    return (cls is str and value.isascii()) or value is None or cls is bool


def _are_flat_models(items: list[Any]) -> bool:
    """Return whether the items have one shape, as models of one class whose fields are all set to plain scalars."""
    cls: Any = type(items[0])
    if not issubclass(cls, pydantic.BaseModel) or (known := record_class(cls)).runs_code or known.excluded:
        return False
    names = set(known.written)
    return all(
        type(each) is cls and each.__pydantic_fields_set__ == names and not each.__pydantic_extra__
        for each in items
    ) and all(map(is_plain_scalar, chain.from_iterable(vars(each).values() for each in items)))


class Description:
    """The shapes of a value. The constructor raises `PayloadError` for a value that can't be written.

    A part that pydantic would alter is an error too, unless a serializer might handle it. That may be a
    serializer of a class around the part or, with `has_serializers`, one in the annotation. The part is then
    noted in `possible_loss`, and `RoundTrip` reads the payload back to see whether the part survives.
    """

    def __init__(self, value: Any, *, has_serializers: bool = False) -> None:
        self.aliases_read_back = True
        self.has_sets = False
        self.possible_loss: PayloadError | None = None
        # The instances of each class that has validators or serializers. An instance inside another of the
        # same class is left out.
        self.with_code: dict[type, list[Any]] = {}

        self._has_serializers = has_serializers
        self._classes_around: list[type] = []
        self._indexes = {shapes.JSON: 0}
        self.is_plain = self._visit(value, 0) == 0

    def write(self, value: Any, by: Annotation | None) -> str:
        return writing.write(value, by, by_alias=self.aliases_read_back, has_sets=self.has_sets)

    def table(self, kept: FieldsByClass | None = None, lost: FieldsByClass | None = None) -> shapes.Table:
        if not kept:
            return tuple(self._indexes)
        return tuple(
            shape._replace(
                kept=tuple(sorted(kept.get(shape.place, ()))),
                lost=tuple(sorted((lost or {}).get(shape.place, ()))),
            )
            for shape in self._indexes
        )

    def _index(self, shape: Shape) -> int:
        return self._indexes.setdefault(shape, len(self._indexes))

    def _visit(self, value: Any, depth: int) -> int:
        """Return the index of the value's shape."""
        if is_plain_scalar(value):
            return 0

        cls: type = type(value)
        shape = shapes.shape_of_type(cls)
        kind = shape.kind
        if kind in _PLAIN_SCALARS:
            self._check_scalar(value)
            return 0
        if kind not in ("record", "mapping") and kind not in shapes.SEQUENCES:
            return self._index(self._leaf(value, shape))
        if depth == PAYLOAD_DEPTH:
            raise PayloadError(f"it is nested deeper than the limit of {PAYLOAD_DEPTH}, or contains itself")

        if kind == "record":
            return self._index(self._record(value, shape, depth))
        if kind == "mapping":
            keys, items = self._keys(value), shapes.to_runs(self._members(value.items(), depth))
            return self._index(Shape(kind, items=items, keys=keys)) if keys or items else 0

        if kind in ("set", "frozenset"):
            self.has_sets = True
            value = _in_written_order(value)
        if kind == "list" and len(value) > 1 and _are_flat_models(value):
            indexes = self._members([(0, value[0])], depth) * len(value)
        else:
            indexes = self._members(enumerate(value), depth)
        items = shapes.to_runs(indexes)
        return self._index(shape._replace(items=items)) if items or kind != "list" else 0

    def _members(self, members: Iterable[tuple[Any, Any]], depth: int) -> list[int]:
        indexes, possible_loss = [], self.possible_loss
        for key, member in members:
            try:
                indexes.append(self._visit(member, depth + 1))
            except PayloadError as error:
                raise error.under(key) from None
            if self.possible_loss is not possible_loss and self.possible_loss is not None:
                possible_loss = self.possible_loss.under(key)
        return indexes

    def _record(self, value: Any, shape: Shape, depth: int) -> Shape:
        cls: type = type(value)
        known = record_class(cls)
        self.aliases_read_back &= known.aliases_read_back
        if known.runs_code:
            if cls not in self._classes_around:
                self.with_code.setdefault(cls, []).append(value)
            self._classes_around.append(cls)

        names = known.written
        unset: tuple[str, ...] = ()
        extras: shapes.Runs = ()
        if known.is_model:
            given = value.__pydantic_fields_set__
            if not given.issuperset(names):
                unset = tuple([name for name in names if name not in given])
            for name in known.excluded:
                if name in given:
                    self._note_possible_loss(
                        f"its field {name!r} is set, but would be lost, since it has exclude=True"
                    )
                else:
                    unset += (name,)
            if value.__pydantic_extra__:
                extras = shapes.to_runs(self._members(value.__pydantic_extra__.items(), depth))

        members = [getattr(value, name, None) for name in names]
        if all(map(is_plain_scalar, members)):
            indexes = [0] * len(names)
        else:
            indexes = self._members(zip(names, members, strict=True), depth)
        if known.runs_code:
            self._classes_around.pop()
        if not (unset or extras or shape.bases or any(indexes)):
            return shape
        fields = tuple([pair for pair in zip(names, indexes, strict=True) if pair[1] or shape.bases])
        return Shape("record", shape.name, shape.place, shape.bases, extras, (), fields, unset)

    def _keys(self, mapping: Mapping[Any, Any]) -> shapes.Runs:
        for key in mapping:
            if type(key) is not str or not key.isascii():
                break
        else:
            return ()

        indexes = []
        for key in mapping:
            shape = shapes.shape_of(key)
            if key is None or shape.kind in ("tuple", "frozenset"):
                self._note_possible_loss(f"a key of type {type(key).__name__} would come back as a string")
            elif isinstance(key, Blob):
                raise PayloadError("a Blob can't be a key; use its digest, and put the Blob in the value")
            elif shape.kind in _PLAIN_SCALARS:
                self._check_scalar(key)
            elif shape.kind in ("datetime", "time"):
                shape = _with_zone(key, shape)
            indexes.append(0 if shape.kind == "str" else self._index(shape))

        try:
            if len(pydantic_core.to_jsonable_python(dict.fromkeys(mapping))) < len(mapping):
                self._note_possible_loss("two keys would become the same JSON string")
        except (TypeError, ValueError):
            self._note_possible_loss("a key has no JSON form")
        return shapes.to_runs(indexes)

    def _check_scalar(self, value: object) -> None:
        if isinstance(value, str):
            if not value.isascii() and _SURROGATE.search(value):
                raise PayloadError("the string holds a lone surrogate, which is not Unicode text")
        elif isinstance(value, float):
            if not math.isfinite(value):
                self._note_possible_loss(f"JSON has no {'NaN' if math.isnan(value) else 'infinity'}")
        elif isinstance(value, int) and value.bit_length() > _LONGEST_INTEGER_BITS:
            raise PayloadError(f"the integer has more than {_LONGEST_INTEGER_BITS} bits")

    def _leaf(self, value: Any, shape: Shape) -> Shape:
        if shape.kind in ("datetime", "time"):
            return _with_zone(value, shape)

        if shape.kind == "enum":
            self._check_scalar(value.value)
        elif isinstance(value, Blob):
            value._upload_in_handler()
        elif isinstance(value, Decimal):
            if not value.is_finite():
                self._note_possible_loss("JSON has no NaN or infinity")
        elif isinstance(value, SECRETS):
            self._note_possible_loss(
                f"a {type(value).__name__} would be stored as stars; pass it among the run's secrets"
            )
        elif isinstance(value, Iterator):
            raise PayloadError("an iterator would be used up; pass a list")
        elif shape.kind in ("bytes", "other"):
            try:
                pydantic_core.to_jsonable_python(value)
            except ValueError:
                self._note_possible_loss(
                    "the bytes are not UTF-8; encode them, for example as base64, or send them as a Blob"
                    if shape.kind == "bytes"
                    else f"{type(value).__name__!r} objects have no JSON form"
                )
        return shape

    def _note_possible_loss(self, reason: str) -> None:
        if not (self._has_serializers or self._classes_around):
            raise PossibleLoss(reason)
        self.possible_loss = self.possible_loss or PossibleLoss(reason)


def _with_zone(value: datetime | time, shape: Shape) -> Shape:
    zone, name = value.tzinfo, ""
    if isinstance(zone, ZoneInfo):
        name = zone.key or UNKNOWN_ZONE
    # A pytz zone, which has `localize`, stands for one fixed offset once it is attached to a time, so it needs no
    # hint.
    elif zone is not None and not hasattr(zone, "localize"):
        offset = zone.utcoffset(None)
        name = UNKNOWN_ZONE if offset is None or offset.total_seconds() % 60 else ""
    return Shape(shape.kind, zone=name, fold=value.fold) if name or value.fold else shape


def _in_written_order(members: Iterable[Any]) -> Iterable[Any]:
    """Return a set's members in the order of their JSON, so that the reader can match each with its shape."""
    if all(shapes.shape_of(member).kind in _PLAIN_SCALARS for member in members):
        return members
    try:
        return sorted(members, key=lambda each: json.dumps(json.loads(writing.write(each, has_sets=True))))
    except writing.SerializationError:
        # Ignore the error here. `Description` will reach the member that has no JSON form, and report its path.
        return members
