"""Text for people that the views, the dashboard and the command line share, so that all three word it alike."""

import re

# Control characters, bidirectional overrides and lone surrogates. They could hide text, or make it read backwards.
_DECEPTIVE = "\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff"
_LAYOUT = "\t\n\r\u2028\u2029"

UNPRINTABLE = re.compile(f"[{_DECEPTIVE}]")
UNPRINTABLE_IN_A_LINE = re.compile(f"[{_DECEPTIVE}{_LAYOUT}]")

_ELLIPSIS = "..."
_TIME_UNITS = [("d", 86400), ("h", 3600), ("min", 60), ("s", 1)]


def spelled_out(character: re.Match[str]) -> str:
    """Return the Python escape for a character that `UNPRINTABLE` matched. Pass this function to `sub`."""
    return ascii(character[0])[1:-1]


def counted(count: int, noun: str) -> str:
    """Return "1 stage" or "2,000 stages"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shortened(text: str, length: int = 80) -> str:
    """Return at most `length` characters, ending with an ellipsis if the text was longer."""
    return text if len(text) <= length else text[: length - len(_ELLIPSIS)] + _ELLIPSIS


def run_title(name: str, method: str | None) -> str:
    """Return a run's name or, for a call of an entity, the entity's name with the method, as in "Cart.add"."""
    return f"{name}.{method}" if method else name


def duration(seconds: float, units: int = 2) -> str:
    """Write a measured duration in at most `units` units, the largest first, as in "2 min 5 s"."""
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    if seconds < 10 and units > 1:
        return f"{seconds:.2g} s"
    return " ".join(f"{count} {unit}" for count, unit in _in_units(round(seconds))[:units] if count)


def compact_duration(seconds: float) -> str:
    """Write a measured duration as one word, as in "2m05s", for the columns of the command line."""
    if seconds < 10:
        return f"{max(seconds, 0):.1f}s"
    return "".join(
        f"{count:02}{unit[0]}" if index and unit != "h" else f"{count}{unit[0]}"
        for index, (count, unit) in enumerate(_in_units(int(seconds))[:2])
    )


def exact_duration(seconds: float) -> str:
    """Write a duration that a user has configured, in full, so that 3,661 s is "1 h 1 min 1 s" and not "1 h 1 min"."""
    return duration(seconds, len(_TIME_UNITS)) if seconds >= 1 and seconds % 1 == 0 else f"{seconds:g} s"


def _in_units(seconds: int) -> list[tuple[int, str]]:
    """Split a duration into days, hours, minutes and seconds, beginning with the largest unit that fits."""
    counts: list[tuple[int, str]] = []
    for unit, size in _TIME_UNITS:
        count, seconds = divmod(seconds, size)
        if count or counts:
            counts.append((count, unit))
    return counts


def policy_settings(
    *,
    open_runs: int | None,
    concurrency: int | None,
    rate: tuple[int, float] | None,
    breaker: tuple[int, float] | None,
    per_label: str | None,
    max_retries: int | None,
    timeout: float | None,
) -> list[str]:
    """Return a phrase for each setting that a policy has.

    `rate` is a number of attempts and a period. `breaker` is a number of failures and a cooldown. Times are in seconds.
    """
    phrases = []
    if open_runs:
        phrases.append(counted(open_runs, "open run"))
    if concurrency:
        phrases.append(f"{concurrency:,} at once")
    if rate:
        phrases.append(f"{rate[0]:,} in {exact_duration(rate[1])}")
    if breaker:
        phrases.append(
            f"a breaker at {counted(breaker[0], 'failure')} (cooldown {exact_duration(breaker[1])})"
        )
    if per_label:
        phrases.append(f"for each {per_label}")
    if max_retries is not None:
        phrases.append(f"{max_retries:,} {'retry' if max_retries == 1 else 'retries'}")
    if timeout is not None:
        phrases.append(f"a timeout of {exact_duration(timeout)}")
    return phrases


def schedule_timing(*, cron: str | None, timezone: str | None, at: str | None, every: float | None) -> str:
    """Say when a schedule ticks. The caller has already written `at` in the reader's time zone."""
    if cron:
        return f"{cron} ({timezone or 'UTC'})"
    return f"once, at {at}" if at else f"every {exact_duration(every or 0)}"
