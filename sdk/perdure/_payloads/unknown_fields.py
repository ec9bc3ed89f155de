"""Passes on the stored fields that a reader's class does not have, when the reader writes the value back.

During a deploy, old code reads and rewrites an entity's state that newer code has stored. Each record with such fields
is remembered by its identity, so the fields stay with their record even if the code moves it within a list.
"""

import json
from typing import Any

from perdure._payloads import shapes
from perdure._payloads.annotations import Annotation
from perdure._payloads.decode import unmatched
from perdure._payloads.errors import path
from perdure._payloads.hint_tracking import HintTracker
from perdure._shared.errors import InvalidRequest


class UnknownFields:
    """The unknown fields of `value`, which `annotation` has just read from this JSON and these hints."""

    def __init__(self, value: Any, text: str, hints: str, annotation: Annotation) -> None:
        self._annotation, self._tracker = annotation, HintTracker()
        # The names of the fields that the payload's own writer did not know either.
        self.passed_on = shapes.from_hints(hints)[-1].passed_on
        # By a record's id: the record, which is kept so that its id is not reused, and its unknown fields.
        self._by_record: dict[int, tuple[Any, dict[str, Any]]] = {}

        for keys, node, record, data in unmatched.records(annotation.root, value, self._parse(text, hints)):
            held = record if isinstance(record, dict) else getattr(record, "__pydantic_extra__", None) or ()
            fields = {key: item for key, item in data.items() if key not in node.own_keys and key not in held}
            if not fields or node.has_own_serializer:
                continue
            if record is None:
                where = path("state", (*keys, next(iter(fields))))
                raise InvalidRequest(
                    f"{where} is stored in an item of a set or the like, and no field reads it"
                )
            self._by_record[id(record)] = (record, fields)

    def add_to(self, value: Any, text: str, hints: str) -> tuple[str, str]:
        """Given the JSON and the hints of the changed value, return them with the unknown fields added."""
        whole, names = self._parse(text, hints), set[str]()
        for _, _, record, data in unmatched.records(self._annotation.root, value, whole, with_matched=True):
            _, fields = self._by_record.get(id(record), (None, {}))
            names.update(added := {key: item for key, item in fields.items() if key not in data})
            data |= added
        if not names:
            return text, hints

        table = shapes.from_hints(self._tracker.hints_for(whole, ""))
        last = shapes.Shape(shapes.EXACT, items=((len(table) - 1, 1),), passed_on=tuple(sorted(names)))
        return json.dumps(whole, ensure_ascii=False, separators=(",", ":")), shapes.to_hints((*table, last))

    def _parse(self, text: str, hints: str) -> Any:
        self._tracker.note(data := json.loads(text), text, hints)
        return data
