"""Chooses the kinds of fault that a seed has, and decides when each occurs."""

from collections import Counter

# Faults are injected only during a seed's first seconds.
FAULT_PERIOD_SECONDS = 8

# The chance of each of these faults at every commit, request, reply or notification that it could affect.
CHANCES = {
    "failed commit": 0.04,
    "ambiguous commit": 0.06,
    "crash before commit": 0.02,
    "crash after commit": 0.02,
    "contended": 0.1,
    "lost request": 0.06,
    "repeated request": 0.12,
    "late request": 0.06,
    "lost reply": 0.06,
    "late reply": 0.06,
    "lost notification": 0.25,
    "repeated notification": 0.1,
    "late notification": 0.15,
}
# timed_faults.py schedules these faults at random times.
TIMED_FAULTS = [
    "server crash",
    "worker crash",
    "worker stall",
    "clock forward",
    "clock back",
    "locked run",
    "locked limiter",
]
KINDS = [*CHANCES, *TIMED_FAULTS]

_NEED_SEVERAL_SERVERS = (
    "contended",
    "lost notification",
    "repeated notification",
    "late notification",
    "locked run",
    "locked limiter",
)


class Faults:
    """The faults of one seed. A seed has only some kinds, since one fault often hides what another would have done."""

    def __init__(self, timeline, random, *, shared):
        share = random.choice([0.1, 0.4, 0.6, 1])
        possible = [kind for kind in KINDS if shared or kind not in _NEED_SEVERAL_SERVERS]
        self.kinds = [kind for kind in possible if random.random() < share]
        self.counts = Counter()
        # The simulated time at which all faults so far are over.
        self.last_ends_at = 0.0

        self._timeline = timeline
        self._random = random
        self._chances = {kind: CHANCES[kind] for kind in self.kinds if kind in CHANCES}

    def occurs(self, kind):
        if self._timeline.now > FAULT_PERIOD_SECONDS or kind not in self._chances:
            return False
        if self._random.random() >= self._chances[kind]:
            return False

        self.count(kind)
        return True

    def count(self, kind):
        self.counts[kind] += 1
        self._timeline.note("fault", kind)
        self.choose_duration(0)

    def choose_duration(self, least, most=None):
        """Return a random duration for a fault, and record that a fault is active until it has passed."""
        seconds = least if most is None else self._random.uniform(least, most)
        self.last_ends_at = max(self.last_ends_at, self._timeline.now + seconds)
        return seconds
