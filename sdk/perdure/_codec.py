"""The one place where values become JSON and back."""

import re
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

# Pydantic quotes a shortened value, and a shortened secret is one that masking can't find.
QUOTED_VALUE = re.compile(r"input_value=.*?, input_type=")


@cache
def _conversion() -> Any:
    """Loaded on first use, since pydantic takes a third as long to import as all the rest."""
    return import_module("perdure._conversion")


class Codec:
    """Converts payloads by an annotation. With `Any`, it writes what it is given and reads plain values.

    An annotation that can't be used raises `TypeError`.
    """

    def __init__(self, annotation: Any = Any) -> None:
        self._adapter = None if annotation is Any else _conversion().adapter_for(annotation)

    def encode(self, value: Any, field: str) -> str:
        text: str = _conversion().encode(value, self._adapter, field)
        return text

    def decode(self, text: str, field: str) -> Any:
        return _conversion().decode(text, self._adapter, field)

    @property
    def is_plain(self) -> bool:
        return self._adapter is None

    def json_schema(self) -> dict[str, Any]:
        schema: dict[str, Any] = {} if self._adapter is None else self._adapter.json_schema()
        return schema


PLAIN = Codec()
codec_for = lru_cache(maxsize=256)(Codec)


def without_shortened_values(text: str) -> str:
    return QUOTED_VALUE.sub(lambda found: "input_type=" if "..." in found[0] else found[0], text)


def revealed(secret: Any) -> Any:
    """Among a run's secrets, pydantic's own kind is what it holds."""
    return _conversion().revealed(secret)
