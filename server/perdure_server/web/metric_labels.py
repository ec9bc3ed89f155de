"""Labels whose values are names that callers choose, such as those of handlers."""

import threading
from collections.abc import Iterable, Sequence
from itertools import islice

from prometheus_client.metrics import MetricWrapperBase

MOST_NAMED = 200
OTHER = "(other)"

# A metric whose first label is the name, followed by the values of its other labels.
Series = tuple[MetricWrapperBase, *tuple[str, ...]]


class NameLabel:
    """Keeps the values of one label bounded, and makes each value's series exist before their first event.

    A name that has had an event keeps its value for good. One that is only expected gives way to those.
    """

    def __init__(self, series: Sequence[Series]) -> None:
        self._series = series
        self._used: set[str] = set()
        self._expected: set[str] = set()
        # Events come from the commit loop's thread, and scrapes from the event loop.
        self._lock = threading.Lock()

    def value_for(self, name: str) -> str:
        """The label's value for an event of this name."""
        if name in self._used:
            return name
        with self._lock:
            value = name if len(self._used) < MOST_NAMED else OTHER
            if value not in self._used:
                self._used.add(value)
                self._create(value)
        return value

    def expect(self, names: Iterable[str]) -> None:
        """Show these names at 0, as far as there is room, in place of those that were expected before."""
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
