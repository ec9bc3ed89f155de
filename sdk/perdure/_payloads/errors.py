"""The errors for payloads that can't be converted. They name the path of the part at fault, and never quote a value."""

import re
from collections.abc import Iterable

from perdure._shared.errors import InvalidRequest
from perdure._shared.truncation import cut_name

# Matches a value that pydantic quotes in an error. Pydantic may shorten it, and a shortened secret can't be masked.
QUOTED_VALUE = re.compile(r"input_value=.*?, input_type=")

_KEYS_SHOWN = 12


class PayloadError(Exception):
    """A part of a value can't be converted. Each container that the error passes through adds its key to the path."""

    def __init__(self, reason: str, keys: Iterable[object] = ()) -> None:
        super().__init__(reason)
        self.path_keys = list(keys)

    def under(self, key: object) -> "PayloadError":
        self.path_keys.insert(0, key)
        return self

    def as_invalid_request(self, field: str) -> InvalidRequest:
        return InvalidRequest(f"{path(field, self.path_keys)}: {self}")


def path(field: str, keys: Iterable[object]) -> str:
    """Format a path such as "input.orders[0].id", from the name of the whole value and the keys below it."""
    parts = [f"[{key}]" if isinstance(key, int) else f".{cut_name(str(key), 60)}" for key in keys]
    return field + "".join(parts if len(parts) <= _KEYS_SHOWN else [*parts[:_KEYS_SHOWN], "..."])
