"""Converts Python's log levels to the protocol's five."""

import logging

from perdure._shared.errors import InvalidRequest

_NAMES = ["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"]


def wire_level(level: int | str) -> str:
    """Return the protocol's name for a Python level, given by number or name. A level in between is rounded down."""
    number = logging.getLevelNamesMapping().get(level.upper()) if isinstance(level, str) else level
    if not isinstance(number, int):
        raise InvalidRequest(f"level must be one of {', '.join(_NAMES)}, not {level!r}")
    return f"LOG_LEVEL_{_NAMES[min(max(number // 10, 1), len(_NAMES)) - 1]}"
