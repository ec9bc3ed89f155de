"""The one place where values become JSON and back."""

import re
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, NamedTuple

from perdure import _limits as limits

# Pydantic quotes a shortened value, and a shortened secret is one that masking can't find.
QUOTED_VALUE = re.compile(r"input_value=.*?, input_type=")


@cache
def _conversion() -> Any:
    """Loaded on first use, since pydantic takes a third as long to import as all the rest."""
    return import_module("perdure._conversion")


class Packed(NamedTuple):
    """A payload as it travels: plain JSON, and hints about what JSON can't say."""

    json: str
    hints: str = ""

    def check_size(self, field: str) -> None:
        limits.check_size(limits.size_of(self.json) + len(self.hints), limits.PAYLOAD_BYTES, field)


class Codec:
    """Converts payloads by an annotation. With `Any`, it writes what it is given and reads plain values.

    An annotation that can't be used raises `TypeError`.
    """

    def __init__(self, annotation: Any = Any) -> None:
        self._adapter = None if annotation is Any else _conversion().adapter_for(annotation)

    def encode(self, value: Any, field: str) -> str:
        text: str = _conversion().encode(value, self._adapter, field)
        return text

    def pack(self, value: Any, field: str) -> Packed:
        """Write a value that must fit the annotation, such as an output."""
        return Packed(self.encode(value, field))

    def pack_input(self, value: Any, field: str) -> Packed:
        """Write a value that the reader may still have to convert, such as a dict for a model."""
        return PLAIN.pack(value, field)

    def decode(self, text: str, field: str, hints: str = "", *, rules: int = limits.WORKFLOW_RULES) -> Any:
        """Read a payload. With `rules=1`, one that has no hints is read as the first release read it."""
        return _conversion().decode(text, self._adapter, field)

    @property
    def has_default_factories(self) -> bool:
        """Whether decoding may call a `default_factory` that could give another value each time."""
        return self._adapter is not None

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
