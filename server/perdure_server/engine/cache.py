"""The open runs that are kept in memory between transactions. The database remains the truth."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from perdure_server.core.model import Run

# Weights are in stages, each of which takes under 1 KB.
_CAPACITY = 50_000
_CONTEXT_BYTES_PER_STAGE = 500

# Reloading a large run at every step would cost far more than keeping it, so one in use is never evicted.
_LARGE = 2_500
_IN_USE_SECONDS = 60


class _Entry(NamedTuple):
    run: Run
    weight: int
    used_at: float


class RunCache:
    def __init__(self) -> None:
        self._small: OrderedDict[str, _Entry] = OrderedDict()
        self._large: OrderedDict[str, _Entry] = OrderedDict()
        self._small_weight = 0

    def take(self, run_id: str) -> Run | None:
        """Remove a run for the length of a transaction. If that fails, the run is simply not put back."""
        if entry := self._small.pop(run_id, None):
            self._small_weight -= entry.weight
        else:
            entry = self._large.pop(run_id, None)
        return entry.run if entry else None

    def put_back(self, runs: Iterable[Run], now: float) -> None:
        for run in runs:
            if run.status.is_terminal:
                continue

            entry = _Entry(run, 2 + run.stage_count + run.context_size // _CONTEXT_BYTES_PER_STAGE, now)
            if entry.weight > _LARGE:
                self._large[run.id] = entry
            else:
                self._small[run.id] = entry
                self._small_weight += entry.weight

        while self._small_weight > _CAPACITY:
            self.take(next(iter(self._small)))
        while self._large and next(iter(self._large.values())).used_at < now - _IN_USE_SECONDS:
            self._large.popitem(last=False)
