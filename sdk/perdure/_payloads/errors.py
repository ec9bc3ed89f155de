"""The wording of refusals, which name a path and never quote a value."""

import re
from collections.abc import Iterable

from perdure._shared.errors import InvalidRequest
from perdure._shared.truncation import cut_name

# Pydantic quotes a shortened value, and a shortened secret is one that masking can't find.
QUOTED_VALUE = re.compile(r"input_value=.*?, input_type=")

_KEYS_SHOWN = 12


class PayloadError(Exception):
    """A part of a value can't travel. Each container that the error passes through adds its step to the path."""

    def __init__(self, reason: str, keys: Iterable[object] = ()) -> None:
        super().__init__(reason)
        self.path_keys = list(keys)

    def under(self, key: object) -> "PayloadError":
        self.path_keys.insert(0, key)
        return self

    def as_invalid_request(self, field: str) -> InvalidRequest:
        return InvalidRequest(f"{path(field, self.path_keys)}: {self}")


def path(field: str, keys: Iterable[object]) -> str:
    parts = [f"[{key}]" if isinstance(key, int) else f".{cut_name(str(key), 60)}" for key in keys]
    return field + "".join(parts if len(parts) <= _KEYS_SHOWN else [*parts[:_KEYS_SHOWN], "..."])
