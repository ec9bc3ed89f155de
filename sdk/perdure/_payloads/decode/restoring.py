"""Restores in a validated value what its JSON could not say, or refuses the value.

Pydantic has already read the whole payload, so every validator has run. The walk here goes through four trees
together: the value, its parsed JSON (`data`), its annotation (`node`) and its shape. It builds only the classes
that the annotation names at that position, and those of their subclasses that the program has already defined.
"""

import json
from collections.abc import Iterator
from datetime import datetime, time
from enum import IntEnum
from typing import Any
from zoneinfo import ZoneInfo

import pydantic
import pydantic_core

from perdure._payloads import comparing, shapes
from perdure._payloads.annotations import Annotation, Node, annotation_of
from perdure._payloads.decode import matching
from perdure._payloads.decode.matching import ABSENT, try_read
from perdure._payloads.errors import PayloadError
from perdure._payloads.shapes import JSON, NO_HINTS, SCALARS, SEQUENCES, Shape, Table, shape_of


class Sent(IntEnum):
    """How the sender meant a part of the value. The higher the member, the less the reader may convert the part."""

    # A validator around the part has already seen what pydantic made of it, and may have moved it.
    FOR_VALIDATORS = 0
    # The part is JSON for pydantic to convert: it comes from another SDK, or is in a dict that was sent for a model.
    FOR_CONVERSION = 1
    # The part is in an input or a signal, where a dict may stand for a model.
    AS_GIVEN = 2
    # The part is in an output, and already has the annotation's type.
    EXACTLY = 3
    # The part is in a field of a model or dataclass instance.
    AS_FIELD = 4
    # The part is in a field that is listed in `Shape.kept`, so any change that a validator made to it is undone.
    AS_KEPT_FIELD = 5


@shapes.cached_if_short
def may_refuse(table: Table, annotation: Annotation) -> bool:
    """Return whether restoring could fail. If it can't, it changes only details such as zones and unset fields."""
    return (
        annotation.root.has_unions
        or (len(table) > 1 and (annotation.runs_code or annotation.has_any))
        or any(shape.zone == shapes.UNKNOWN_ZONE or _may_be_subclass(shape, annotation) for shape in table)
    )


def is_needed(table: Table, annotation: Annotation) -> bool:
    return may_refuse(table, annotation) or any(
        shape.unset or shape.zone or shape.fold or shape.kept for shape in table
    )


def _may_be_subclass(shape: Shape, annotation: Annotation) -> bool:
    return shape.kind == "record" and any(matching.is_base_of(shape, cls) for cls in annotation.classes)


class Restoration:
    """Applies a table of shapes to a validated value.

    With `lenient`, a part that would be refused stays as pydantic read it. `hints_dropped` means that the
    payload is a context value with no shapes, so a JSON string or list may have been sent as some other type.
    """

    def __init__(self, table: Table, *, lenient: bool = False, hints_dropped: bool = False) -> None:
        self._table, self._lenient, self._hints_dropped = table, lenient, hints_dropped

    def restore(self, value: Any, text: str, annotation: Annotation) -> Any:
        shape, sent = self._table[-1], Sent.FOR_CONVERSION if self._table is NO_HINTS else Sent.AS_GIVEN
        if shape.kind == shapes.EXACT:
            shape, sent = shapes.root_of(self._table), Sent.EXACTLY
        return self._restore(value, json.loads(text), annotation.root, shape, sent)

    def _shapes(self, runs: shapes.Runs, count: int) -> list[Shape]:
        return list(shapes.from_runs(runs, count, self._table))

    def _part(self, key: object, value: Any, data: Any, node: Node, shape: Shape, sent: Sent) -> Any:
        try:
            return self._restore(value, data, node, shape, sent)
        except PayloadError as error:
            if self._lenient:
                return value
            raise error.under(key) from None

    def _restore(self, value: Any, data: Any, node: Node, shape: Shape, sent: Sent) -> Any:
        if sent is Sent.AS_KEPT_FIELD:
            value = _without_validators(value, data, node, shape)
        elif shape is JSON and not node.has_unions:
            return value
        if value is None:
            return None
        if node.has_validators and sent < Sent.EXACTLY:
            sent = Sent.FOR_VALIDATORS

        if node.kind == "union":
            value, member = self._choose(value, data, node, shape, sent)
            return value if member is None else self._restore(value, data, member, shape, sent)
        if node.kind == "any":
            if sent < Sent.AS_FIELD or data is ABSENT:
                return value
            value = _built_by_shape(value, data, shape)

        if isinstance(value, datetime | time):
            return _in_zone(value, shape)
        if node.kind == "record":
            return self._record(value, data, node, shape, sent)
        if node.kind in ("mapping", "any") and isinstance(value, dict):
            return self._mapping(value, data, node, shape, sent)
        if node.kind in ("sequence", "any") and shape_of(value).kind in SEQUENCES:
            return self._sequence(value, data, node, shape, sent)
        return value

    # Unions.

    def _choose(
        self, value: Any, data: Any, union: Node, shape: Shape, sent: Sent
    ) -> tuple[Any, Node | None]:
        """Return the value as the union member that was sent, and that member.

        If no hint says which member was sent, pydantic's choice is kept, unless two members fit equally well.
        """
        holders = [member for member in union.members if matching.may_hold(member, value)]
        chosen = holders[0] if holders else None
        if data is ABSENT:
            return value, chosen

        if self._hints_dropped:
            matching.refuse_several_types(data, union)
        elif not _is_for_conversion(value, shape, sent):
            if len(holders) <= 1 and matching.is_as_sent(value, shape, data):
                return value, chosen
            if found := self._members_like(data, union, shape, sent):
                if sent is not Sent.FOR_VALIDATORS:
                    return found
                if comparing.types_in(found[0]) == comparing.types_in(try_read(union.validate_type, data)):
                    return value, found[1]
                raise PayloadError(
                    "a validator around it would take it for another member of its union; send it in an instance "
                    "of the validator's model, or give each class a Literal field of its own"
                )

        if data is not None:
            matching.refuse_tie(value, data, union)
        return value, chosen

    def _members_like(self, data: Any, union: Node, shape: Shape, sent: Sent) -> tuple[Any, Node] | None:
        if named := matching.members_named(union, shape):
            if len(named) > 1:
                # The same class can be in a union twice, as a generic dataclass with two parameters.
                found = self._best_of(named, data, shape, sent)
                return found if len({member.cls for member in named}) == 1 else None
            if (value := try_read(named[0].validate, data)) is not ABSENT:
                return value, named[0]
            raise PayloadError(
                f"it was sent as {shape.name}, but does not fit the {shape.name} of the annotation"
            )

        for base in shape.bases:
            for member in union.members:
                if member.cls is not None and member.cls.__name__ == base:
                    return try_read(member.validate, data), member
        return self._best_of(union.members, data, shape, sent)

    def _best_of(self, members: list[Node], data: Any, shape: Shape, sent: Sent) -> tuple[Any, Node] | None:
        read = ((try_read(member.validate, data), member) for member in members)
        alike = [(value, member) for value, member in read if matching.is_like(value, shape, data)]
        if len(alike) <= 1:
            return alike[0] if alike else None

        for value, member in alike:
            try:
                if self._is_wholly_like(self._restore(value, data, member, shape, sent), shape, data):
                    return member.validate(data), member
            except PayloadError:
                continue
        return None

    def _is_wholly_like(self, value: Any, shape: Shape, data: Any) -> bool:
        if not matching.is_like(value, shape, data):
            return False
        if isinstance(value, set | frozenset) and isinstance(data, list):
            members = zip(self._shapes(shape.items, len(data)), data, strict=True)
            sent_types = {(shape_of(part) if each is JSON else each)[:2] for each, part in members}
            return sent_types == {shape_of(each)[:2] for each in value}

        parts: Iterator[tuple[Any, Shape, Any]] = iter(())
        if shape.kind == "record" and isinstance(data, dict):
            fields = ((name, self._table[index]) for name, index in shape.fields if name in data)
            parts = ((getattr(value, name, None), field, data[name]) for name, field in fields)
        elif isinstance(data, dict) and isinstance(value, dict):
            keys = zip(value, self._shapes(shape.keys, len(data)), data, strict=False)
            if not all(matching.is_like(*each) for each in keys):
                return False
            parts = zip(value.values(), self._shapes(shape.items, len(data)), data.values(), strict=False)
        elif isinstance(data, list) and shape_of(value).kind in SEQUENCES:
            parts = zip(value, self._shapes(shape.items, len(data)), data, strict=False)
        return all(self._is_wholly_like(*part) for part in parts)

    # Records.

    def _record(self, value: Any, data: Any, node: Node, shape: Shape, sent: Sent) -> Any:
        if node.cls is not None and shape.kind == "record" and matching.is_subclass_of(shape, node.cls):
            value, node = matching.as_subclass(value, data, node.cls, shape)
        if not issubclass(type(value), node.cls or dict):
            return value

        is_instance = (
            node.cls is not None and shape.kind == "record" and matching.has_name_of(shape, node.cls)
        )
        if is_instance:
            if shape.lost:
                raise PayloadError(comparing.why_lost(shape.name, shape.lost[0]), [shape.lost[0]])
            if shape.kept and sent is Sent.FOR_VALIDATORS:
                raise PayloadError(
                    f"a validator around it would see its field {shape.kept[0]!r} changed, since {shape.name} "
                    "changes it when it is read; send it in an instance of the validator's model"
                )
            sent = Sent.AS_FIELD
        elif node.cls is not None:
            own = annotation_of(node.cls)
            sent = min(
                sent, Sent.FOR_VALIDATORS if own is None or own.root_class_runs_code else Sent.FOR_CONVERSION
            )

        by_name, by_key = self._shapes_of_fields(shape, data)
        for name, field in node.fields.items():
            key = next((key for key in field.keys if key in data), None) if isinstance(data, dict) else None
            part = ABSENT if key is None else data[key]
            part_shape = by_name.get(name) or by_key.get(key, JSON)
            if node.is_root_model:
                part, part_shape = data, by_name.get(name, JSON) if shape.kind == "record" else shape
            elif key is None and not (field.is_required and is_instance):
                # The field has its default value, which other instances may share, so it must not be changed.
                continue

            part_sent = Sent.AS_KEPT_FIELD if is_instance and name in shape.kept else sent
            old = value.get(name) if isinstance(value, dict) else getattr(value, name, None)
            if (new := self._part(name, old, part, field.node, part_shape, part_sent)) is not old:
                (object.__setattr__ if node.cls else dict.__setitem__)(value, name, new)

        if isinstance(value, pydantic.BaseModel) and shape.kind == "record":
            self._extras(value, data, node, shape, sent)
            given = value.model_fields_set
            if is_instance:
                # Count a field as set even if `exclude_if` left it out of the JSON. `shape.unset` lists the
                # really unset fields.
                given = given | {name for name, field in node.fields.items() if field.may_be_left_out}
            object.__setattr__(value, "__pydantic_fields_set__", given.difference(shape.unset))
        return value

    def _shapes_of_fields(self, shape: Shape, data: Any) -> tuple[dict[str, Shape], dict[Any, Shape]]:
        """Return the shapes of the fields, by field name if a record was sent, and by JSON key if a mapping was."""
        if shape.kind == "mapping" and isinstance(data, dict):
            return {}, dict(zip(data, self._shapes(shape.items, len(data)), strict=True))
        return {name: self._table[index] for name, index in shape.fields}, {}

    def _extras(self, model: pydantic.BaseModel, data: Any, node: Node, shape: Shape, sent: Sent) -> None:
        if (extras := model.model_extra) and isinstance(data, dict):
            for key, extra in zip(extras, self._shapes(shape.items, len(extras)), strict=True):
                extras[key] = self._part(key, extras[key], data.get(key, ABSENT), node.values, extra, sent)

    # Containers.

    def _mapping(self, value: dict[Any, Any], data: Any, node: Node, shape: Shape, sent: Sent) -> Any:
        count = len(value)
        entries = (
            list(data.items()) if isinstance(data, dict) and len(data) == count else [(ABSENT,) * 2] * count
        )
        item_shapes = self._shapes(shape.items if shape.kind == "mapping" else (), count)
        if shape.kind == "record":
            by_name, _ = self._shapes_of_fields(shape, data)
            item_shapes = [by_name.get(key, JSON) for key, _ in entries]
        key_shapes = self._shapes(shape.keys, count)

        if sent is Sent.FOR_VALIDATORS and _depends_on_order(item_shapes, node.values):
            self._refuse_if_moved(list(value.values()), _values_of(data), [node.values] * count, shape)

        restored = {}
        for (key, item), (key_data, item_data), key_shape, item_shape in zip(
            value.items(), entries, key_shapes, item_shapes, strict=True
        ):
            new_key = self._key(key, key_data, node.keys, key_shape, sent)
            restored[new_key] = self._part(key, item, item_data, node.values, item_shape, sent)
        value.clear()
        value.update(restored)
        return value

    def _key(self, key: Any, text: Any, node: Node, shape: Shape, sent: Sent) -> Any:
        if shape.kind in ("bool", "int", "float") and node.kind in ("union", "any") and text is not ABSENT:
            # JSON made a string of this numeric key, so it is parsed back to a number.
            number = try_read(json.loads, text)
            if node.kind == "any":
                return number if sent >= Sent.AS_FIELD and number is not ABSENT else key
            read = try_read(node.validate_type, number)
            return read if type(read) is SCALARS[shape.kind] else key
        return self._part(key, key, text, node, shape, min(sent, Sent.AS_FIELD))

    def _sequence(self, value: Any, data: Any, node: Node, shape: Shape, sent: Sent) -> Any:
        is_set = isinstance(value, set | frozenset)
        items = list(value)
        if node.kind == "any":
            items = list(data) if isinstance(data, list) else items
        elif is_set:
            # Read the members again one by one, to pair each with its JSON: a set loses order and merges equal members.
            items = [try_read(node.item(0).validate, each) for each in data] if isinstance(data, list) else []
            if not items or ABSENT in items or (sent < Sent.EXACTLY and len(set(items)) != len(value)):
                return value

        count = len(items)
        parts = data if isinstance(data, list) and len(data) == count else [ABSENT] * count
        nodes = [node.item(index) for index in range(count)]
        item_shapes = self._shapes(shape.items if shape.kind in SEQUENCES else (), count)

        may_have_moved = sent is Sent.FOR_VALIDATORS
        if may_have_moved and count and is_set and set(items) != value:
            return value
        if may_have_moved and count and not is_set and _depends_on_order(item_shapes, nodes[0]):
            self._refuse_if_moved(items, data, nodes, shape)

        restored = [
            self._part(index, *each, sent)
            for index, each in enumerate(zip(items, parts, nodes, item_shapes, strict=True))
        ]
        if node.kind == "any":
            try:
                return SEQUENCES.get(shape.kind, list)(restored)
            except TypeError:
                raise PayloadError(
                    "the members of this set can't be built, since the annotation here is Any"
                ) from None
        if isinstance(value, set | frozenset | tuple):
            return getattr(value, "_make", type(value))(restored)
        value.clear()
        value.extend(restored)
        return value

    def _refuse_if_moved(self, items: list[Any], data: Any, nodes: list[Node], shape: Shape) -> None:
        """Raise `PayloadError` if a validator has sorted or dropped items, since hints find their items by position."""
        if shape is JSON:
            return
        if isinstance(data, list) and len(data) == len(items):
            unmoved = (try_read(node.validate, each) for node, each in zip(nodes, data, strict=True))
            if all(map(comparing.is_same_in_json, unmoved, items)):
                return
        raise PayloadError(
            "a validator rearranges these items, so their classes or zones would be mixed up; "
            "send an instance of the model, which has been validated already"
        )


def _values_of(data: Any) -> Any:
    return list(data.values()) if isinstance(data, dict) else ABSENT


def _depends_on_order(item_shapes: list[Shape], node: Node) -> bool:
    return len(set(item_shapes)) > 1 or node.has_unions


def _is_for_conversion(value: Any, shape: Shape, sent: Sent) -> bool:
    """Return whether the sender left the choice among a union's members to pydantic, which has produced `value`."""
    if sent >= Sent.EXACTLY:
        return False
    if shape is JSON:
        return sent < Sent.AS_GIVEN or bool(matching.records_in(value))
    return shape.kind == "mapping" and not isinstance(value, dict)


def _without_validators(value: Any, data: Any, node: Node, shape: Shape) -> Any:
    """Return a field's value as it was sent, ignoring what validators have made of it."""
    if data is None or node.kind == "any":
        return value if data is ABSENT else data
    if data is not ABSENT:
        # Some types, such as paths, are themselves built by a validator.
        for read in (node.validate_type, node.validate):
            if matching.is_like(fresh := try_read(read, data), shape, data):
                return fresh
        if (fresh := try_read(node.validate_type, data)) is not ABSENT:
            return fresh
    return value


def _built_by_shape(value: Any, data: Any, shape: Shape) -> Any:
    """Build the value of a field whose annotation is `Any` from its shape. A container's items are restored later."""
    if shape.kind in SCALARS:
        built = try_read(shapes.adapter(SCALARS[shape.kind]).validate_json, pydantic_core.to_json(data))
        return value if built is ABSENT else built
    if shape.name:
        raise PayloadError(
            f"this {shape.name} would arrive as plain JSON, since the annotation here is Any; "
            f"name {shape.name} in the annotation, or convert the value first"
        )
    return value


def _in_zone(value: datetime | time, shape: Shape) -> datetime | time:
    # A `tzinfo` that is not pydantic's own was set by a validator, and is left alone.
    if not (shape.zone or shape.fold) or not isinstance(value.tzinfo, pydantic_core.TzInfo | None):
        return value
    if not shape.zone:
        return value.replace(fold=1)
    if shape.zone == shapes.UNKNOWN_ZONE:
        raise PayloadError(
            "its time zone would arrive as a fixed offset; use a zoneinfo.ZoneInfo, or datetime.UTC"
        )

    try:
        zone = ZoneInfo(shape.zone)
    except (KeyError, ValueError, OSError):
        raise PayloadError(
            f"the reader does not know its time zone, {shape.zone!r:.60}; update tzdata"
        ) from None

    local = value.replace(tzinfo=zone, fold=int(bool(shape.fold)))
    if isinstance(value, time) or isinstance(local, time):
        return local
    written, meant = value.utcoffset(), local.utcoffset()
    if written is None or meant is None:
        return value
    # JSON drops the seconds of an offset. A larger difference means that the reader has other time zone data than the
    # sender, and then the instant is kept instead of the wall-clock time.
    return local if abs(written - meant).total_seconds() < 60 else value.astimezone(zone)
