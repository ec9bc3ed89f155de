"""Passes on the stored fields that a reader's class does not have, when the reader writes the value back.

During a deploy, old code reads and rewrites an entity's state that newer code has stored. Each record with such fields
is remembered by its identity, so the fields stay with their record even if the code moves it within a list.
"""

import json
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from perdure._payloads import shapes
from perdure._payloads.annotations import Annotation
from perdure._payloads.decode import unmatched
from perdure._payloads.errors import path
from perdure._payloads.hint_tracking import HintTracker
from perdure._shared.errors import InvalidRequest

# The JSON keys that lead to a record.
Keys = tuple[str, ...]
# Given JSON and its hints, returns the JSON of what the reader's class makes of them.
Reread = Callable[[str, str], str]


class UnknownFields:
    """The unknown fields of `value`, which `annotation` has just read from this JSON and these hints."""

    def __init__(self, value: Any, text: str, hints: str, annotation: Annotation, reread: Reread) -> None:
        self._annotation, self._reread, self._tracker = annotation, reread, HintTracker()
        # By a record's id: the record, which is kept so that its id is not reused, and its unknown fields.
        self._by_record: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._names: set[str] = set()

        stored = self._parse(text, hints)
        rearranged = self._rearranged(value, stored, json.loads(reread(text, hints)))
        for keys, node, record, data in unmatched.records(annotation.root, value, stored):
            held = record if isinstance(record, dict) else getattr(record, "__pydantic_extra__", None) or ()
            fields = {key: item for key, item in data.items() if key not in node.own_keys and key not in held}
            is_traced = record is not None and not any(keys[: len(each)] == each for each in rearranged)
            if fields and is_traced:
                self._by_record[id(record)] = (record, fields)
                self._names.update(fields)
            elif fields and not node.has_own_serializer:
                raise InvalidRequest(
                    f"no field reads {path('state', (*keys, next(iter(fields))))}, which is stored in an item of a "
                    "set, or of a collection that a validator rearranges"
                )

    def add_to(self, value: Any, text: str, hints: str) -> tuple[str, str]:
        """Given the JSON and the hints of the changed value, return them with the unknown fields added.

        A field is left out if it would change what the class reads. A validator has then moved its content to another
        field, and would overwrite that field again.
        """
        plain, with_all = json.loads(self._reread(text, hints)), self._with(self._names, value, text, hints)
        if json.loads(self._reread(*with_all)) == plain:
            return with_all

        # A validator may also set a field to something new each time, such as the time.
        again = json.loads(self._reread(text, hints))
        steady = [key for key in plain if again.get(key) == plain[key]]

        def is_unread(name: str) -> bool:
            read = json.loads(self._reread(*self._with([name], value, text, hints)))
            return all(read.get(key) == plain[key] for key in steady)

        return self._with([*filter(is_unread, self._names)], value, text, hints)

    def _with(self, wanted: Collection[str], value: Any, text: str, hints: str) -> tuple[str, str]:
        whole, has_added = self._parse(text, hints), False
        for _, _, record, data in unmatched.records(self._annotation.root, value, whole, with_matched=True):
            _, fields = self._by_record.get(id(record), (None, {}))
            added = {key: item for key, item in fields.items() if key not in data and key in wanted}
            has_added |= bool(added)
            data |= added
        if not has_added:
            return text, hints

        table = shapes.marked_exact(shapes.from_hints(self._tracker.hints_for(whole, "")))
        return json.dumps(whole, ensure_ascii=False, separators=(",", ":")), shapes.to_hints(table)

    def _rearranged(self, value: Any, stored: Any, read: Any) -> set[Keys]:
        """Return the paths of the collections whose records, as read, differ from those stored in the same places."""
        before, after = (
            [
                (keys, data)
                for keys, _, _, data in unmatched.records(
                    self._annotation.root, value, each, with_matched=True
                )
            ]
            for each in (stored, read)
        )
        counts = Counter(keys for keys, _ in before)
        read_at: dict[Keys, list[dict[str, Any]]] = {keys: [] for keys in counts}
        for keys, data in reversed(after):
            read_at.setdefault(keys, []).append(data)
        return {
            keys
            for keys, data in before
            if counts[keys] > 1 and not (read_at[keys] and _agree(data, read_at[keys].pop()))
        }

    def _parse(self, text: str, hints: str) -> Any:
        self._tracker.note(data := json.loads(text), text, hints)
        return data


def _agree(stored: dict[str, Any], read: dict[str, Any]) -> bool:
    return all(isinstance(item, dict | list) or read.get(key, item) == item for key, item in stored.items())
