"""Divides a stage's life into queueing, running, backoff and waiting, and puts that on a scale."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from perdure.v1 import run_pb2
from perdure_server.web.dashboard.formats import duration, enum_name, seconds

_SETBACKS = {"FAILED", "TIMED_OUT", "LEASE_LOST", "STALLED"}
_LEAST_WIDTH = 0.5
_LEAST_SECONDS = 0.001
_LABEL_SHARE = 0.1

_MOST_FOLDS = 3
_FOLD_RATIO = 5
_FOLD_SHARE = 0.3
_LEAST_FOLDED_SECONDS = 30

_TICK_STEPS = [
    *(digit * 10.0**power for power in range(-3, 1) for digit in (1, 2, 5)),
    *(count * unit for unit in (1, 60) for count in (10, 15, 30, 60, 120, 300)),
    *(hours * 3600 for hours in (12, 24, 48, 120, 240, 720, 2160, 8760, 87600, 876000)),
]


class Span(NamedTuple):
    # One of queued, running, failed (an attempt that came to nothing), backoff and waiting.
    kind: str
    start: float
    end: float


def spans_of(stage: run_pb2.StageView, now: float) -> list[Span]:
    spans = []
    began_at = seconds(stage.began_at)

    # What lies between attempts is known only since it last began, and only if none is left out.
    is_whole = not stage.attempts or stage.attempts[0].number == 1 or stage.workflow
    idle_since, idle_kind = began_at if is_whole else 0, "waiting"

    for attempt in stage.attempts:
        ready_at, started_at = seconds(attempt.ready_at), seconds(attempt.started_at)
        ended_at, is_setback = seconds(attempt.ended_at) or now, enum_name(attempt, "outcome") in _SETBACKS
        is_since_it_began = 0 < began_at <= started_at

        if is_since_it_began and idle_since:
            spans.append(Span(idle_kind, idle_since, ready_at))
        spans += [
            Span("queued", ready_at, started_at),
            Span("failed" if is_setback else "running", started_at, ended_at),
        ]
        if is_since_it_began:
            idle_since, idle_kind = ended_at, "backoff" if is_setback else "waiting"

    end, ready_at = seconds(stage.ended_at) or now, seconds(stage.ready_at)
    if idle_since:
        spans.append(Span(idle_kind, idle_since, ready_at or end))
    if ready_at:
        spans.append(Span("queued", ready_at, end))
    return [span for span in spans if span.end > span.start or span.kind in ("running", "failed")]


class Scale:
    """From the first span's start to the last one's end, as percentages. Its ticks count from `origin`.

    A week's wait would leave no room for the seconds of work around it, so such a stretch is folded.
    """

    def __init__(self, rows: Iterable[list[Span]], origin: float) -> None:
        edges = sorted({edge for row in rows for span in row for edge in (span.start, span.end)}) or [origin]
        self.folds = _long_stretches(edges)
        self._start = edges[0]

        unfolded = max(
            edges[-1] - edges[0] - sum(fold.end - fold.start for fold in self.folds), _LEAST_SECONDS
        )
        self._fold_length = unfolded * _FOLD_SHARE
        self._length = unfolded + len(self.folds) * self._fold_length
        self.ticks = list(self._ticks(origin, self.folds[0].start if self.folds else edges[-1]))

    def x(self, time: float) -> float:
        return round(min(self._share(time), 100 - _LEAST_WIDTH), 2)

    def width(self, span: Span) -> float:
        return round(max(self._share(span.end) - self._share(span.start), _LEAST_WIDTH), 2)

    def _share(self, time: float) -> float:
        # A fold's ends are edges of spans, so no time that is drawn lies within one.
        saved = sum(fold.end - fold.start - self._fold_length for fold in self.folds if fold.end <= time)
        return (time - self._start - saved) / self._length * 100

    def _ticks(self, origin: float, until: float) -> Iterator[tuple[float, str]]:
        """Round times, each with room for its label."""
        step = min((step for step in _TICK_STEPS if self._length / step <= 5), default=self._length)
        offset = -((origin - self._start) // step) * step
        while origin + offset + self._length * _LABEL_SHARE < until:
            yield self.x(origin + offset), duration(offset) if offset else "0"
            offset += step


def _long_stretches(edges: list[float]) -> list[Span]:
    """The few in which nothing happened, if each is far longer than all the rest together."""
    stretches = [Span("fold", start, end) for start, end in pairwise(edges)]
    stretches.sort(key=lambda stretch: stretch.start - stretch.end)
    lengths = [stretch.end - stretch.start for stretch in stretches]

    for count in reversed(range(1, min(_MOST_FOLDS, len(lengths) - 1) + 1)):
        if lengths[count - 1] > max(_FOLD_RATIO * sum(lengths[count:]), _LEAST_FOLDED_SECONDS):
            return sorted(stretches[:count])
    return []
