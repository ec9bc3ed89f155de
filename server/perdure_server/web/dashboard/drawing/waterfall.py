"""Divides a stage's life into spans of queueing, running, backoff and waiting, and puts them on a time axis."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from perdure.v1 import run_pb2
from perdure_server.web.dashboard.formats import enum_name, seconds
from perdure_server.wording import duration

_FAILED_OUTCOMES = {"FAILED", "TIMED_OUT", "LEASE_LOST", "STALLED"}
_LEAST_WIDTH = 0.5
_LEAST_SECONDS = 0.001
_LABEL_SHARE = 0.1

_MOST_BREAKS = 3
_BREAK_RATIO = 5
_BREAK_SHARE = 0.3
_LEAST_BREAK_SECONDS = 30

_TICK_INTERVALS = [
    *(digit * 10.0**power for power in range(-3, 1) for digit in (1, 2, 5)),
    *(count * unit for unit in (1, 60) for count in (10, 15, 30, 60, 120, 300)),
    *(hours * 3600 for hours in (12, 24, 48, 120, 240, 720, 2160, 8760, 87600, 876000)),
]


class Span(NamedTuple):
    # One of "queued", "running", "failed" (an attempt that did not succeed), "backoff", "waiting", or "break"
    # for a break in the axis.
    kind: str
    start: float
    end: float


def spans_of(stage: run_pb2.StageView, now: float) -> list[Span]:
    spans = []
    began_at = seconds(stage.began_at)

    # The idle time between attempts is drawn only from `began_at` on, which a rerun resets. The idle time before
    # the first listed attempt is not drawn if earlier attempts were left out of the list, except for a workflow.
    is_whole = not stage.attempts or stage.attempts[0].number == 1 or stage.workflow
    idle_since, idle_kind = began_at if is_whole else 0, "waiting"

    for attempt in stage.attempts:
        ready_at, started_at = seconds(attempt.ready_at), seconds(attempt.started_at)
        ended_at, has_failed = (
            seconds(attempt.ended_at) or now,
            enum_name(attempt, "outcome") in _FAILED_OUTCOMES,
        )
        is_since_last_begin = 0 < began_at <= started_at

        if is_since_last_begin and idle_since:
            spans.append(Span(idle_kind, idle_since, ready_at))
        spans += [
            Span("queued", ready_at, started_at),
            Span("failed" if has_failed else "running", started_at, ended_at),
        ]
        if is_since_last_begin:
            idle_since, idle_kind = ended_at, "backoff" if has_failed else "waiting"

    end, ready_at = seconds(stage.ended_at) or now, seconds(stage.ready_at)
    if idle_since:
        spans.append(Span(idle_kind, idle_since, ready_at or end))
    if ready_at:
        spans.append(Span("queued", ready_at, end))
    return [span for span in spans if span.end > span.start or span.kind in ("running", "failed")]


class Scale:
    """Maps times to percentages of an axis that runs from the first span's start to the last span's end.

    The tick labels count from `origin`. A week's wait would leave no room for the seconds of work around it, so
    the axis has a break in place of such a gap.
    """

    def __init__(self, rows: Iterable[list[Span]], origin: float) -> None:
        edges = sorted({edge for row in rows for span in row for edge in (span.start, span.end)}) or [origin]
        self.breaks = _long_gaps(edges)
        self._start = edges[0]

        to_scale = max(edges[-1] - edges[0] - sum(gap.end - gap.start for gap in self.breaks), _LEAST_SECONDS)
        self._break_length = to_scale * _BREAK_SHARE
        self._length = to_scale + len(self.breaks) * self._break_length
        self.ticks = list(self._ticks(origin, self.breaks[0].start if self.breaks else edges[-1]))

    def x(self, time: float) -> float:
        return round(min(self._share(time), 100 - _LEAST_WIDTH), 2)

    def width(self, span: Span) -> float:
        return round(max(self._share(span.end) - self._share(span.start), _LEAST_WIDTH), 2)

    def _share(self, time: float) -> float:
        # A break begins and ends at the edges of spans, so no time that is drawn lies inside a break.
        saved = sum(gap.end - gap.start - self._break_length for gap in self.breaks if gap.end <= time)
        return (time - self._start - saved) / self._length * 100

    def _ticks(self, origin: float, until: float) -> Iterator[tuple[float, str]]:
        """Yield the position and the label of each tick. Ticks are at round times, and leave room for their labels."""
        interval = min(
            (interval for interval in _TICK_INTERVALS if self._length / interval <= 5), default=self._length
        )
        offset = -((origin - self._start) // interval) * interval
        while origin + offset + self._length * _LABEL_SHARE < until:
            yield self.x(origin + offset), duration(offset) if offset else "0"
            offset += interval


def _long_gaps(edges: list[float]) -> list[Span]:
    """Return the few gaps between events that are each far longer than all the other gaps together."""
    gaps = [Span("break", start, end) for start, end in pairwise(edges)]
    gaps.sort(key=lambda gap: gap.start - gap.end)
    lengths = [gap.end - gap.start for gap in gaps]

    for count in reversed(range(1, min(_MOST_BREAKS, len(lengths) - 1) + 1)):
        if lengths[count - 1] > max(_BREAK_RATIO * sum(lengths[count:]), _LEAST_BREAK_SECONDS):
            return sorted(gaps[:count])
    return []
