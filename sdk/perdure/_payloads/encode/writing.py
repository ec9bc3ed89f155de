"""Writes a value's JSON, with the members of each set in sorted order."""

import json
from collections import deque
from collections.abc import Mapping
from typing import Any

import pydantic
import pydantic_core

from perdure._payloads.annotations import Annotation
from perdure._payloads.errors import QUOTED_VALUE


class SerializationError(ValueError):
    """The value does not have the annotation's type, or a serializer has raised."""


def write(value: Any, by: Annotation | None = None, *, by_alias: bool = True, has_sets: bool) -> str:
    try:
        if by is None:
            data = pydantic_core.to_json(value, by_alias=by_alias, round_trip=True)
        else:
            data = by.adapter.dump_json(value, warnings="error", by_alias=by_alias, round_trip=True)
    except ValueError as error:
        raise SerializationError(" ".join(QUOTED_VALUE.sub("input_type=", str(error)).split())) from None

    if has_sets:
        data = pydantic_core.to_json(_with_sets_sorted(value, json.loads(data)))
    return data.decode()


def _with_sets_sorted(value: Any, plain: Any) -> Any:
    """Sort the lists in `plain`, the parsed JSON of `value`, that came from sets.

    A set's order differs between processes, but a repeated request or a replayed step must have the same JSON.
    """
    if isinstance(value, pydantic.RootModel):
        return _with_sets_sorted(value.root, plain)

    if (
        isinstance(value, list | tuple | set | frozenset | deque)
        and isinstance(plain, list)
        and len(plain) == len(value)
    ):
        items = list(map(_with_sets_sorted, value, plain))
        return sorted(items, key=json.dumps) if isinstance(value, set | frozenset) else items
    if not isinstance(plain, dict):
        return plain

    if isinstance(value, Mapping):
        members = dict(zip(plain, value.values(), strict=False))
    else:
        fields = getattr(type(value), "__pydantic_fields__", {})
        names = {field.serialization_alias or name: name for name, field in fields.items()}
        members = {key: getattr(value, str(names.get(key, key)), None) for key in plain}
    return {key: _with_sets_sorted(members.get(key), item) for key, item in plain.items()}
