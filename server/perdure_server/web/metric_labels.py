"""Bounds the cardinality of the metric labels whose values users choose, such as the names of handlers."""

import threading
from collections.abc import Iterable, Sequence
from itertools import islice

from prometheus_client.metrics import MetricWrapperBase

MOST_NAMED = 200
OTHER = "(other)"

# One series to create for each name: a metric whose first label is the name, and the values of its other labels.
Series = tuple[MetricWrapperBase, *tuple[str, ...]]


class NameLabel:
    """Keeps the number of one label's values bounded, and creates each value's series before its first event.

    A name that has had an event keeps its series for good. A name that was passed to `expect` and has had no event
    loses its series when the room is needed for a name with an event. Names beyond the limit are counted as
    `OTHER`.
    """

    def __init__(self, series: Sequence[Series]) -> None:
        self._series = series
        self._used: set[str] = set()
        self._expected: set[str] = set()
        # Events come from the commit loop's thread, and scrapes from the event loop.
        self._lock = threading.Lock()

    def value_for(self, name: str) -> str:
        """Return the label value under which to count an event: the name, or `OTHER` once the limit is reached."""
        if name in self._used:
            return name
        with self._lock:
            value = name if len(self._used) < MOST_NAMED else OTHER
            if value not in self._used:
                self._used.add(value)
                self._create(value)
        return value

    def expect(self, names: Iterable[str]) -> None:
        """Create series at 0 for these names, as far as there is room.

        A name from an earlier call loses its series if it is not among the names kept now and has had no event.
        """
        with self._lock:
            room = max(MOST_NAMED - len(self._used), 0)
            unused = list(islice((name for name in names if name not in self._used), room + 1))
            expected = set(unused[:room])
            if len(unused) >= room:
                expected.add(OTHER)

            for value in self._expected - expected - self._used:
                for metric, *others in self._series:
                    metric.remove(value, *others)
            for value in expected - self._expected:
                self._create(value)
            self._expected = expected

    def _create(self, value: str) -> None:
        for metric, *others in self._series:
            metric.labels(value, *others)
