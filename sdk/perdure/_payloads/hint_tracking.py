"""Keeps the hints of a context value that a handler reads as plain JSON, changes, and writes back.

`ctx.values["orders"].append(order)` writes the earlier orders back as the dicts that they were read as. Without
their hints, a typed reader would validate them a second time. So each part that is read is remembered by its
identity, and gets its old shape wherever it appears in a value that is written.
"""

import json
from typing import Any, NamedTuple

from perdure._payloads import shapes
from perdure._payloads.errors import PayloadError
from perdure._payloads.shapes import JSON, Shape, Table


class _TrackedPart(NamedTuple):
    # This reference keeps the part alive, so that Python does not reuse its id.
    part: Any
    # A separate copy of the part as it was read, which shows whether the handler has changed it.
    as_read: Any
    shape: Shape
    table: Table


class HintTracker:
    """The parts of the values that one attempt has read, with the shapes that they were stored with."""

    def __init__(self) -> None:
        self._parts: dict[int, _TrackedPart] = {}

    def note(self, value: Any, text: str, hints: str) -> None:
        """Remember the parts of `value`, which has just been decoded from `text` as plain JSON."""
        try:
            table = shapes.from_hints(hints)
        except PayloadError:
            return
        self._note(value, json.loads(text), shapes.root_of(table), table)

    def hints_for(self, value: Any, hints: str) -> str:
        """Add to the hints of a value the shapes that its parts had when they were read."""
        table, merged = shapes.from_hints(hints), _Merger(self._parts)
        return shapes.to_hints(merged.table()) if merged.add(value, table[-1], table) else ""

    def _note(self, part: Any, as_read: Any, shape: Shape, table: Table) -> None:
        # Python shares one object among equal numbers and among very short strings, so those can't be tracked by
        # identity.
        if shape is JSON or not (isinstance(part, dict | list) or (isinstance(part, str) and len(part) > 1)):
            return

        self._parts[id(part)] = _TrackedPart(part, as_read, shape, table)
        if shape.kind == "record" and isinstance(part, dict):
            for name, index in shape.fields:
                self._note(part.get(name), as_read.get(name), table[index], table)
        elif shape.kind != "record" and not isinstance(part, str):
            item_shapes = shapes.from_runs(shape.items, len(part), table)
            for item in zip(_items(part), _items(as_read), item_shapes, strict=True):
                self._note(*item, table)


class _Merger:
    """Merges the shapes from several tables into one new table. The indexes that it returns are in the new table."""

    def __init__(self, parts: dict[int, _TrackedPart]) -> None:
        self._parts = parts
        self._indexes = {JSON: 0}

    def table(self) -> Table:
        return tuple(self._indexes)

    def add(self, part: Any, shape: Shape, table: Table) -> int:
        """Add the part's shape, and return its index. `shape`, in `table`, describes the part as it is now."""
        tracked = self._parts.get(id(part))
        if tracked is not None and shape is JSON and part == tracked.as_read:
            return self._copy(tracked.shape, tracked.table)
        if type(part) not in (dict, list, tuple):
            return self._copy(shape, table)

        item_shapes = shapes.from_runs(shape.items, len(part), table)
        items = [self.add(*item, table) for item in zip(_items(part), item_shapes, strict=True)]
        if tracked is not None and tracked.shape.kind == "record":
            return self._edited_record(tracked, items)

        kind = tracked.shape.kind if tracked else shapes.shape_of(part).kind
        keys, runs = self._copy_runs(shape.keys, table), shapes.to_runs(items)
        is_plain = kind in ("mapping", "list") and not (keys or runs)
        return 0 if is_plain else self._index(Shape(kind, items=runs, keys=keys))

    def _edited_record(self, tracked: _TrackedPart, items: list[int]) -> int:
        """Add the shape of a record whose dict was edited. It keeps its class, and the edited fields count as set."""
        part, as_read, shape, table = tracked
        if not isinstance(part, dict):
            return self._copy(shape, table)

        edited = {
            key: index
            for (key, item), index in zip(part.items(), items, strict=True)
            if key not in as_read or item != as_read[key]
        }
        fields = {name: self._copy(table[index], table) for name, index in shape.fields}
        fields |= {key: index for key, index in edited.items() if index or key in fields}
        # A field stays unset only if its name is a key of the dict and was not edited. A field that is stored
        # under an alias can't be checked, so it counts as set.
        unset = tuple(name for name in shape.unset if name in part and name not in edited)
        extras = self._copy_runs(shape.items, table)
        return self._index(shape._replace(fields=tuple(fields.items()), unset=unset, items=extras))

    def _copy(self, shape: Shape, table: Table) -> int:
        if shape is JSON:
            return 0
        items, keys = self._copy_runs(shape.items, table), self._copy_runs(shape.keys, table)
        fields = tuple((name, self._copy(table[index], table)) for name, index in shape.fields)
        return self._index(shape._replace(items=items, keys=keys, fields=fields))

    def _copy_runs(self, runs: shapes.Runs, table: Table) -> shapes.Runs:
        return tuple((self._copy(table[index], table), count) for index, count in runs)

    def _index(self, shape: Shape) -> int:
        return self._indexes.setdefault(shape, len(self._indexes))


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container
