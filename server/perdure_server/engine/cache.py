"""The open runs that are kept in memory between transactions. The database remains the truth."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from perdure_server.core.model import Run

# Weights are in stages, each of which takes about 1 KB.
_CAPACITY = 50_000
_RUN_OVERHEAD = 2
_CONTEXT_BYTES_PER_STAGE = 1_000

# Reloading a run costs in proportion to its weight, and so does the time for which it is spared after
# each use. Without that, runs that take turns would evict each other at every step.
_SPARED_SECONDS_PER_STAGE = 0.02
_LONGEST_SPARED = 60


class _Entry(NamedTuple):
    run: Run
    weight: int
    spared_until: float


class RunCache:
    def __init__(self) -> None:
        self._recent: OrderedDict[str, _Entry] = OrderedDict()
        self._weight = 0
        # Those that did not fit, but are still in use.
        self._spared: dict[str, _Entry] = {}
        self._pruned_at = 0.0

    def take(self, run_id: str) -> Run | None:
        """Remove a run for the length of a transaction. If that fails, the run is simply not put back."""
        if entry := self._recent.pop(run_id, None):
            self._weight -= entry.weight
        else:
            entry = self._spared.pop(run_id, None)
        return entry.run if entry else None

    def peek(self, run_id: str) -> Run | None:
        entry = self._recent.get(run_id) or self._spared.get(run_id)
        return entry.run if entry else None

    def put_back(self, runs: Iterable[Run], now: float) -> None:
        for run in runs:
            if not run.status.is_terminal:
                weight = (
                    _RUN_OVERHEAD
                    + run.stage_count
                    + run.unread_count
                    + run.context_size // _CONTEXT_BYTES_PER_STAGE
                )
                spared_for = min(weight * _SPARED_SECONDS_PER_STAGE, _LONGEST_SPARED)
                self._recent[run.id] = _Entry(run, weight, now + spared_for)
                self._weight += weight

        while self._weight > _CAPACITY:
            run_id, entry = self._recent.popitem(last=False)
            self._weight -= entry.weight
            if entry.spared_until > now:
                self._spared[run_id] = entry

        if self._spared and abs(now - self._pruned_at) > 1:
            self._spared = {
                run_id: entry for run_id, entry in self._spared.items() if entry.spared_until > now
            }
            self._pruned_at = now
