"""The queue of simulated events, the simulated time, and the trace.

Faults move the servers' clocks, never this time.
"""

from heapq import heappop, heappush
from itertools import count


class InvariantViolation(BaseException):
    """A check has failed. This is not an `Exception`, because the engine would catch that and carry on."""


def require(condition, promise, *details):
    if not condition:
        raise InvariantViolation(" ".join([promise, *map(repr, details)]))


class Timeline:
    def __init__(self):
        self.now = 0.0
        self.trace = []
        self._events = []
        self._numbers = count()

    def after(self, seconds, action, *arguments):
        heappush(self._events, (self.now + seconds, next(self._numbers), action, arguments))

    def advance(self):
        self.now, _, action, arguments = heappop(self._events)
        action(*arguments)

    def note(self, *what):
        self.trace.append((round(self.now, 4), *what))
