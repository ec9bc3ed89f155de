"""Checks the arguments that users pass, and converts them to what the protocol's messages take."""

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any

from perdure._shared.errors import InvalidRequest
from perdure._shared.truncation import quoted
from perdure._shared.validation import check_name, check_text

Duration = float | timedelta

_INT32 = range(-(2**31), 2**31)


def seconds(duration: Duration, field: str) -> float:
    """Convert a duration to seconds. Here and below, `field` names the argument in the error message."""
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    if isinstance(duration, bool) or not isinstance(duration, int | float):
        raise InvalidRequest(
            f"{field} must be a number of seconds or a timedelta, not {type(duration).__name__}"
        )
    return float(min(max(duration, -1e300), 1e300)) if isinstance(duration, int) else duration


def optional_seconds(duration: Duration | None, field: str) -> float | None:
    return None if duration is None else seconds(duration, field)


def aware(time: datetime, field: str, timezone: str | None = None) -> datetime:
    """Return `time` with a time zone. A naive time gets `timezone`, and is refused if that is None."""
    if not isinstance(time, datetime):
        raise InvalidRequest(f"{field} must be a datetime, not {type(time).__name__}")
    if not 1970 < time.year < 9000:
        raise InvalidRequest(f"{field} must be a time after 1970 and before the year 9000")
    if time.tzinfo is not None:
        return time
    if timezone is None:
        raise InvalidRequest(f"{field} needs a time zone, as in 2030-01-02T03:04+00:00")

    # This is imported late because few programs need it, and it would slow down `import perdure`.
    from perdure._shared.zones import zone

    return time.replace(tzinfo=zone(timezone))


def whole_number(number: int, field: str) -> int:
    if isinstance(number, bool) or not isinstance(number, int) or number not in _INT32:
        raise InvalidRequest(f"{field} must be a whole number that fits in 32 bits, not {number!r}")
    return number


def at_least_one(number: int, field: str) -> int:
    if whole_number(number, field) < 1:
        raise InvalidRequest(f"{field} must be at least 1, not {number}")
    return number


def flag(value: object, field: str) -> bool:
    """Refuse a text, such as one from an environment variable, since even "false" would count as true."""
    if value not in (True, False, None):
        raise InvalidRequest(f"{field} must be True or False, not {value!r}")
    return bool(value)


def names(given: str | Iterable[str], field: str) -> list[str]:
    """Return one name, or several, as a checked list. A set is sorted, so that the request is always the same."""
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for name in listed:
        check_name(name, f"{field}: a name")
    return sorted(listed) if isinstance(given, set | frozenset) else listed


def sendable_labels(labels: Mapping[str, str] | None, field: str = "labels") -> dict[str, str]:
    return {
        sendable_text(key, f"{field}: a key"): sendable_text(value, f"{field}[{quoted(key)}]")
        for key, value in mapping_items(labels, field)
    }


def mapping_items(mapping: Mapping[str, Any] | None, field: str) -> Iterable[tuple[str, Any]]:
    if not isinstance(mapping, Mapping | None):
        raise InvalidRequest(f"{field} must be a mapping, not a {type(mapping).__name__}")
    return (mapping or {}).items()


def sendable_text(text: str, field: str) -> str:
    """Refuse text that protobuf can't carry. The server checks the other rules for names."""
    if not (isinstance(text, str) and text.isascii()):
        check_text(text, field)
    return text
