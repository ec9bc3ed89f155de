"""The runs that timers and dispatch leave out for a while.

The queries for due timers and for queued stages return the earliest rows. If the run at the front could not be
processed, they would return it again and again, and delay every run behind it. So such a run is excluded from those
queries for a few seconds, or for longer if it is damaged. Commands that name the run are not affected.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from math import inf
from random import Random

from perdure_server.engine.sweep_timer import SweepTimer

log = logging.getLogger("perdure.server")

_MIN_QUARANTINE_SECONDS, _MAX_QUARANTINE_SECONDS = 1, 10
_MAX_DAMAGED_SECONDS = 300
_BUSY_SECONDS = 0.25
# Each excluded id is a parameter of the queries, so their number is limited.
_MAX_IN_QUERY = 500


class ExcludedRuns:
    def __init__(self, random: Random, sweep: SweepTimer) -> None:
        self._random = random
        self._sweep = sweep
        # Maps each run's id to when its exclusion ends. The sweep timer is always set to fire by that time, and the
        # engine then calls `expire`.
        self._until: dict[str, float] = {}
        self._logged_damage: set[str] = set()
        self._tries: Counter[str] = Counter()

    def run_ids(self) -> Iterator[str]:
        return islice(self._until, _MAX_IN_QUERY)

    def damaged(self) -> set[str]:
        """Return the excluded runs that have been found to be damaged."""
        return {run_id for run_id in self._until if run_id in self._tries}

    def add_busy(self, run_ids: Iterable[str], now: float) -> None:
        """Briefly exclude runs that another server's large operation is changing."""
        self._add(dict.fromkeys(sorted(run_ids), now + _BUSY_SECONDS))

    def quarantine(self, run_ids: Iterable[str], now: float) -> None:
        """Exclude runs of which at least one has caused an unexpected exception.

        Each run is excluded for a random time. The runs therefore come back separately, which isolates the faulty one.
        """
        seconds = (_MIN_QUARANTINE_SECONDS, _MAX_QUARANTINE_SECONDS)
        self._add({run_id: now + self._random.uniform(*seconds) for run_id in sorted(run_ids)})

    def add_damaged(self, damage: Mapping[str, str], now: float) -> None:
        """Quarantine runs that need a row which can't be decrypted. Each is tried again, less and less often."""
        for message in set(damage.values()) - self._logged_damage:
            log.error("%s", message)
            self._logged_damage.add(message)
        for run_id in sorted(damage):
            self._tries[run_id] += 1
            seconds = min(
                _MAX_QUARANTINE_SECONDS * 2 ** min(self._tries[run_id] - 1, 10), _MAX_DAMAGED_SECONDS
            )
            self._add({run_id: now + self._random.uniform(seconds / 2, seconds)})

    def expire(self, now: float) -> None:
        """End the exclusions whose time is up, and those that lie too far ahead because the clock went back."""
        latest = now + (_MAX_DAMAGED_SECONDS if self._tries else _MAX_QUARANTINE_SECONDS)
        self._until = {run_id: until for run_id, until in self._until.items() if now < until <= latest}
        self._sweep.request(min(self._until.values(), default=inf))

    def _add(self, until: dict[str, float]) -> None:
        self._until |= until
        self._sweep.request(min(until.values(), default=inf))
