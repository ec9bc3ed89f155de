"""Parses cron lines.

The `cronsim` library computes the times. This module adds shorthands such as `@daily`, ranges that wrap around such
as `FRI-MON`, and a check of step values such as the 5 in `*/5`.
"""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from cronsim import CronSim, CronSimError

from perdure._shared import validation
from perdure._shared.errors import InvalidRequest

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class _Field(NamedTuple):
    name: str
    first: int
    last: int
    # The count of values after which the field repeats. Sunday is both 0 and 7, so a week has 7 and not 8.
    cycle: int
    words: str = ""

    def value(self, text: str) -> int | None:
        if text in (words := self.words.split()):
            return self.first + words.index(text)
        number = _number(text)
        return number if number is not None and self.first <= number <= self.last else None


_FIELDS = (
    _Field("minute", 0, 59, 60),
    _Field("hour", 0, 23, 24),
    _Field("day", 1, 31, 31),
    _Field("month", 1, 12, 12, "JAN FEB MAR APR MAY JUN JUL AUG SEP OCT NOV DEC"),
    _Field("weekday", 0, 7, 7, "SUN MON TUE WED THU FRI SAT"),
)


class _Range(NamedTuple):
    """A term such as `*/5`, `10/5` or `FRI-MON`."""

    start: int
    end: int
    step: int

    def values(self, field: _Field) -> list[int]:
        end = self.end if self.start <= self.end else self.end + field.cycle
        return [field.first + (n - field.first) % field.cycle for n in range(self.start, end + 1, self.step)]


def times_after(line: str, start: datetime) -> Iterator[datetime]:
    fields = (",".join(_unwrapped(field, term) for term in terms) for field, terms in _terms(line))
    try:
        return CronSim(" ".join(fields), start)
    except CronSimError as error:
        raise InvalidRequest(f"cron: {line!r} is refused: {error}") from None


def check_steps(line: str) -> None:
    """Refuse a step value that is longer than its range, such as `*/90` for minutes, which would tick every hour.

    `times_after` does not make this check, so that a schedule that is already stored with such a value goes on
    ticking.
    """
    for field, terms in _terms(line):
        for term in terms:
            if "/" in term and not _takes_its_step(field, term):
                raise InvalidRequest(
                    f"cron: {line!r} is refused: the step in {term!r} is longer than its range. A step counts "
                    f"only within the {field.name} field, so this means the same as its first value alone. "
                    "For a fixed interval, use every instead of cron"
                )


def _takes_its_step(field: _Field, term: str) -> bool:
    found = _range(field, term)
    return found is not None and (found.step in (1, field.cycle) or len(found.values(field)) > 1)


def _terms(line: str) -> list[tuple[_Field, list[str]]]:
    validation.check_text(line, "cron")
    texts = _SHORTHANDS.get(line.strip().lower(), line).upper().split()
    if len(texts) != len(_FIELDS):
        raise InvalidRequest(
            f"cron needs five fields (minute, hour, day, month, weekday) or a word like @daily, not {line!r}"
        )
    return [(field, text.split(",")) for field, text in zip(_FIELDS, texts, strict=True)]


def _unwrapped(field: _Field, term: str) -> str:
    """Write a range that passes the end of its field, such as `SAT-SUN`, as a list, which `cronsim` accepts."""
    found = _range(field, term)
    if found is None or found.start <= found.end:
        return term
    return ",".join(map(str, found.values(field)))


def _range(field: _Field, term: str) -> _Range | None:
    """Parse a term that has a range or a step value. Return None for any other term, and for an invalid term."""
    span, has_step, step_text = term.partition("/")
    first, has_end, last = span.partition("-")
    if not has_step and not has_end:
        return None

    start = field.first if span == "*" else field.value(first)
    end = field.value(last) if has_end else field.last
    step = _number(step_text) if has_step else 1
    return None if start is None or end is None or not step else _Range(start, end, step)


def _number(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() else None
