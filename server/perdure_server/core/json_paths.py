"""Follows a dotted path, such as `parcels.0.state`, into decoded JSON."""

import json
import re
from typing import Any


class Number(str):
    """A JSON number as it was spelled, so that no digit is lost."""


DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number)
_INDEX = re.compile("[0-9]{1,9}")


def follow(value: Any, path: str) -> Any:
    """Return the value at the path. Raise `LookupError` with the shortest part of the path that leads nowhere."""
    segments = path.split(".") if path else []
    for count, segment in enumerate(segments, 1):
        if isinstance(value, dict) and segment in value:
            value = value[segment]
        elif isinstance(value, list) and _INDEX.fullmatch(segment) and int(segment) < len(value):
            value = value[int(segment)]
        else:
            raise LookupError(".".join(segments[:count]))
    return value
