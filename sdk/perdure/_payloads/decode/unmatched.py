"""Finds the records in a payload that have a key which no field reads, or that lack the key of some field."""

import json
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import repeat
from typing import Any, NamedTuple

import pydantic_core

from perdure._payloads import shapes
from perdure._payloads.annotations import Annotation, Node


class Unmatched(NamedTuple):
    """What did not match in one record."""

    # The JSON keys that lead to the record. The indexes of lists and the keys of mappings are left out.
    path: tuple[str, ...]
    # The keys that no field reads, with their values.
    ignored: dict[str, Any]
    # The fields that have no key, with their defaults as plain JSON. A field with no default has `...`.
    defaulted: dict[str, Any]
    # Whether the writer's class has the same qualified name as the reader's, and no serializer of its own. If
    # so, each key in the JSON was a field of some version of that class.
    is_same_class: bool
    # The name of the reader's class, and all the JSON keys that belong to its fields.
    class_name: str
    own_keys: Collection[str]


def find(value: Any, text: str, hints: str, annotation: Annotation) -> Iterator[Unmatched]:
    """Yield the unmatched records in the JSON `text`, which `annotation` has read as `value`."""
    writers: set[str] | None = None
    for path, node, record, data in records(annotation.root, value, json.loads(text or "null")):
        ignored = {key: item for key, item in data.items() if key not in node.own_keys}
        # A validator of the class may have set a field from a key with another name.
        was_set = getattr(record, "__pydantic_fields_set__", ())
        defaulted = {
            name: _default(record, name)
            for name, field in node.fields.items()
            if data.keys().isdisjoint(field.keys) and not field.may_be_left_out and name not in was_set
        }

        if writers is None:
            writers = {shape.place for shape in shapes.from_hints(hints) if shape.kind == "record"}
        is_same_class = shapes.shape_of(record).place in writers and not node.has_own_serializer
        yield Unmatched(path, ignored, defaulted, is_same_class, node.record_name, node.own_keys)


def records(
    node: Node, value: Any, data: Any, path: tuple[str, ...] = (), *, with_matched: bool = False
) -> Iterator[tuple[tuple[str, ...], Node, Any, dict[str, Any]]]:
    """Yield the path, annotation node, value and JSON of each record whose keys are not its fields' names.

    With `with_matched`, the other records are yielded too. The value is None where it can't be determined.
    """
    if not isinstance(data, (dict, list)) or not node.has_records:
        return

    if node.kind == "union":
        if member := _member(node, value, data):
            yield from records(member, value, data, path, with_matched=with_matched)
    elif node.is_root_model:
        yield from records(
            node.fields["root"].node, getattr(value, "root", None), data, path, with_matched=with_matched
        )
    elif node.kind == "sequence" and isinstance(data, list):
        for index, (item, item_data) in enumerate(zip(_items(value, data), data, strict=False)):
            yield from records(node.item(index), item, item_data, path, with_matched=with_matched)
    elif node.kind == "mapping" and isinstance(data, dict):
        for item, item_data in zip(_items(value, data), data.values(), strict=False):
            yield from records(node.values, item, item_data, path, with_matched=with_matched)
    elif node.kind == "record" and isinstance(data, dict):
        if with_matched or data.keys() != node.fields.keys():
            yield path, node, value, data
        for name, field in node.fields_with_records:
            if key := next((key for key in field.keys if key in data), None):
                yield from records(
                    field.node, _field_of(value, name), data[key], (*path, key), with_matched=with_matched
                )


def _member(union: Node, value: Any, data: Any) -> Node | None:
    """Return the union member that read the data, or None if that can't be determined."""
    members = [each for each in union.members if each.cls is type(value)]
    if not members:
        kinds = ("sequence",) if isinstance(data, list) else ("mapping", "record", "any")
        members = [each for each in union.members if each.cls is None and each.kind in kinds]
    return members[0] if len(members) == 1 else None


def _items(value: Any, data: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple | deque | dict) and len(value) == len(data):
        return value.values() if isinstance(value, dict) else value
    return repeat(None)


def _field_of(record: Any, name: str) -> Any:
    return record.get(name, ...) if isinstance(record, dict) else getattr(record, name, ...)


def _default(record: Any, name: str) -> Any:
    try:
        return pydantic_core.to_jsonable_python(_field_of(record, name))
    except ValueError:
        return ...
