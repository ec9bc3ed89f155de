"""The times at which a schedule ticks."""

import math
from collections.abc import Iterator
from datetime import datetime
from itertools import count, takewhile

from google.protobuf.timestamp_pb2 import Timestamp

from perdure._shared import validation
from perdure._shared.errors import InvalidRequest
from perdure._shared.zones import zone
from perdure.v1 import schedule_service_pb2 as wire
from perdure_server.core.schedules import cron

_YEAR_9000 = 221_845_392_000


def check(timing: wire.Timing, now: float) -> None:
    if timing.overlap not in wire.Overlap.values():
        raise InvalidRequest("overlap must be skip, queue, replace or allow")
    if timing.catch_up not in wire.CatchUp.values():
        raise InvalidRequest("catch_up must be latest, none or all")
    zone(timing.timezone)

    match timing.WhichOneof("kind"):
        case "cron":
            if next(times_after(timing, now, now), None) is None:
                raise InvalidRequest(f"cron: {timing.cron!r} never comes")
            cron.check_steps(timing.cron)
        case "every_seconds":
            validation.check_seconds(timing.every_seconds, "every")
            if timing.every_seconds < 1:
                raise InvalidRequest(f"every must be at least 1 second, not {timing.every_seconds:g}")
        case "at":
            seconds_of(timing.at, "at")
        case _:
            raise InvalidRequest("give one of cron, every and at")


def seconds_of(timestamp: Timestamp, field: str) -> float:
    if not 0 < timestamp.seconds < _YEAR_9000:
        raise InvalidRequest(f"{field} must be a time after 1970 and before the year 9000")
    return timestamp.seconds + timestamp.nanos / 1e9


def same_times(one: wire.Timing, other: wire.Timing) -> bool:
    """Return whether two timings tick at the same times, whatever their overlap and catch-up rules."""

    def times(timing: wire.Timing) -> tuple[object, ...]:
        return (timing.cron, timing.cron and (timing.timezone or "UTC"), timing.every_seconds, timing.at)

    return times(one) == times(other)


def times_after(timing: wire.Timing, anchor: float, after: float) -> Iterator[float]:
    """Return the schedule's times after `after`, in order. An interval extends both ways from `anchor`."""
    times: Iterator[float]
    if timing.HasField("at"):
        times = iter([seconds_of(timing.at, "at")])
    elif timing.HasField("every_seconds"):
        every = timing.every_seconds
        times = (round(anchor + n * every, 3) for n in count(math.floor((after - anchor) / every)))
    else:
        start = datetime.fromtimestamp(after, zone(timing.timezone))
        times = (time.timestamp() for time in cron.times_after(timing.cron, start))

    # When daylight saving time ends and an hour repeats, cron can give a time from the first pass of that hour,
    # which is already over.
    return (time for time in takewhile(lambda time: time < _YEAR_9000, times) if time > after)


def latest(timing: wire.Timing, anchor: float, first: float, now: float) -> float:
    """Return the schedule's last time up to `now`, given that `first` is one of its times.

    It searches backwards in windows that double, so it is fast however many times lie in between.
    """
    window = 1.0
    while now - window >= first:
        if recent := list(takewhile(lambda time: time <= now, times_after(timing, anchor, now - window))):
            return recent[-1]
        window *= 2
    return max([first, *takewhile(lambda time: time <= now, times_after(timing, anchor, first))])
