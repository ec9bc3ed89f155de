"""The open runs that are kept in memory between transactions. The database remains the truth."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from perdure._shared.limits import MIB
from perdure_server.core.model.run import Run

# Idle runs are kept up to the first size, and those that are in use up to the second.
_CAPACITY, _MAX_BYTES = 50 * MIB, 210 * MIB
_RUN_OVERHEAD = 1_024

# Reloading a run costs in proportion to its size, and so does the time for which it is spared after
# each use. Without that, runs that take turns would evict each other at every step.
_PROTECTED_SECONDS_PER_BYTE = 20 / MIB
_MAX_PROTECTED_SECONDS = 60


class _Entry(NamedTuple):
    run: Run
    size: int
    protected_until: float


class RunCache:
    def __init__(self) -> None:
        self._recent: OrderedDict[str, _Entry] = OrderedDict()
        # Those that did not fit, but are still in use. Both are in order of last use.
        self._overflow: OrderedDict[str, _Entry] = OrderedDict()
        self._recent_size = self._overflow_size = self._reserved_size = 0
        self._pruned_at = 0.0

    def take(self, run_id: str) -> Run | None:
        """Remove a run for the length of a transaction. If that fails, the run is simply not put back."""
        if entry := self._recent.pop(run_id, None):
            self._recent_size -= entry.size
        elif entry := self._overflow.pop(run_id, None):
            self._overflow_size -= entry.size
        return entry.run if entry else None

    def peek(self, run_id: str) -> Run | None:
        entry = self._recent.get(run_id) or self._overflow.get(run_id)
        return entry.run if entry else None

    def put_back(self, runs: Iterable[Run], now: float) -> None:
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
        """Make room for what a large operation has in memory, until the next call."""
        self._reserved_size = size
        self._shrink()

    def _shrink(self) -> None:
        # The run that was used last stays, or one that has just been loaded might never be decided.
        fewest = 0 if self._reserved_size else 1
        while (
            len(self._overflow) > fewest
            and self._recent_size + self._overflow_size + self._reserved_size > _MAX_BYTES
        ):
            self.take(next(iter(self._overflow)))
