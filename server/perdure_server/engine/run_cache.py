"""Keeps open runs in memory between transactions, so that a result does not have to reload its whole run.

The database remains the source of truth, and the cache contains only committed state. A transaction removes each run
that it uses, and the engine puts the run back only after the commit. Eviction is least-recently-used, except that a run
is protected for a while after each use.
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from perdure._shared.limits import MIB
from perdure_server.core.model.run import Run

# The cache normally keeps up to `_CAPACITY` bytes. Runs that were used recently are protected from eviction, and can
# make it grow to `_MAX_BYTES`.
_CAPACITY, _MAX_BYTES = 50 * MIB, 210 * MIB
_RUN_OVERHEAD = 1_024

# A larger run costs more to reload, so it is protected for longer after each use. Without protection, large runs
# that are served round-robin would evict each other in every transaction.
_PROTECTED_SECONDS_PER_BYTE = 20 / MIB
_MAX_PROTECTED_SECONDS = 60


class _Entry(NamedTuple):
    run: Run
    size: int
    protected_until: float


class RunCache:
    def __init__(self) -> None:
        # Both dictionaries are ordered from least to most recently used, and no run is in both.
        self._recent: OrderedDict[str, _Entry] = OrderedDict()
        # The runs that were evicted from `_recent` while they were still protected.
        self._overflow: OrderedDict[str, _Entry] = OrderedDict()
        self._recent_size = self._overflow_size = self._reserved_size = 0
        self._pruned_at = 0.0

    def take(self, run_id: str) -> Run | None:
        """Remove and return a run, for use in one transaction. If the transaction fails, the run is not put back."""
        if entry := self._recent.pop(run_id, None):
            self._recent_size -= entry.size
        elif entry := self._overflow.pop(run_id, None):
            self._overflow_size -= entry.size
        return entry.run if entry else None

    def peek(self, run_id: str) -> Run | None:
        """Return a run without removing it."""
        entry = self._recent.get(run_id) or self._overflow.get(run_id)
        return entry.run if entry else None

    def put_back(self, runs: Iterable[Run], now: float) -> None:
        """Cache those of the runs that are still open, and evict others as needed."""
        for run in runs:
            if not run.status.is_terminal:
                size = _RUN_OVERHEAD + run.size
                self._recent[run.id] = _Entry(
                    run, size, now + min(size * _PROTECTED_SECONDS_PER_BYTE, _MAX_PROTECTED_SECONDS)
                )
                self._recent_size += size

        while self._recent_size > _CAPACITY:
            run_id, entry = self._recent.popitem(last=False)
            self._recent_size -= entry.size
            if entry.protected_until > now:
                self._overflow[run_id] = entry
                self._overflow_size += entry.size

        if self._overflow and abs(now - self._pruned_at) > 1:
            self._pruned_at = now
            for run_id in [
                run_id for run_id, entry in self._overflow.items() if entry.protected_until <= now
            ]:
                self.take(run_id)
        self._shrink()

    def reserve(self, size: int) -> None:
        """Leave `size` bytes free for a large operation. Each call replaces the previous reservation."""
        self._reserved_size = size
        self._shrink()

    def _shrink(self) -> None:
        # Keep the most recently used run even if it is too large. Otherwise a run could be evicted right after every
        # load, and never be decided.
        fewest = 0 if self._reserved_size else 1
        while (
            len(self._overflow) > fewest
            and self._recent_size + self._overflow_size + self._reserved_size > _MAX_BYTES
        ):
            self.take(next(iter(self._overflow)))
