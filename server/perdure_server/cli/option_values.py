"""Parses the values of options and arguments: durations, times, JSON payloads and labels."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, overload

from perdure import InvalidRequest
from perdure_server.cli.pipeline_file import parse_json

_DURATION = re.compile(r"([0-9]+(?:\.[0-9]+)?) ?([smhd]?)")
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


@overload
def parse_duration(text: str, flag: str) -> float: ...
@overload
def parse_duration(text: None, flag: str) -> None: ...
def parse_duration(text: str | None, flag: str) -> float | None:
    if text is None:
        return None
    if found := _DURATION.fullmatch(text.strip()):
        return float(found[1]) * _UNITS[found[2]]
    raise InvalidRequest(f"{flag} takes seconds, or a number with s, m, h or d, as in 30d, not {text!r}")


def parse_past_time(text: str | None, flag: str) -> datetime | None:
    """Parse an ISO time, or a duration that means "this long ago". A time with no UTC offset is local time."""
    if text is None:
        return None
    # The time is tried first, since a date such as 20300102 would also pass for a number of seconds.
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text).astimezone(UTC)
    with suppress(InvalidRequest, OverflowError):
        return datetime.now(UTC) - timedelta(seconds=parse_duration(text, flag))
    raise InvalidRequest(
        f"{flag} takes how long ago, as in 90m or 2d, or a time, as in 2030-01-02T03:04, not {text!r}"
    )


def parse_exact_time(text: str | None, flag: str) -> datetime | None:
    """Parse an ISO time that has its UTC offset, so that it means the same on every machine."""
    if text is None:
        return None
    with suppress(ValueError, OverflowError):
        if (time := datetime.fromisoformat(text)).tzinfo:
            return time.astimezone(UTC)
    raise InvalidRequest(
        f"{flag} takes a time with its offset, as in 2030-01-02T03:04:05.678901Z, not {text!r}"
    )


def parse_payload(text: str, noun: str = "payload") -> Any:
    try:
        return parse_json(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(
            f"the {noun} is not valid JSON ({error}); quote a string as '\"text\"'"
        ) from None


def parse_labels(pairs: list[str] | None) -> dict[str, str]:
    labels: dict[str, str] = {}
    for pair in pairs or []:
        key, equals, value = pair.partition("=")
        if not equals:
            raise InvalidRequest(f"--label takes KEY=VALUE, not {pair!r}")
        if labels.setdefault(key, value) != value:
            raise InvalidRequest(f"nothing has both {key}={labels[key]} and {key}={value}; give one of them")
    return labels
