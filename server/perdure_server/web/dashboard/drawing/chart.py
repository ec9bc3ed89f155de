"""Stacked bars of the runs that ended in each slot of time. Lengths are percentages."""

from collections.abc import Iterator
from typing import NamedTuple

from perdure_server.views.fleet.activity import Slot

# One failure among thousands must still show.
_LEAST_HEIGHT = 3
_BAR_SHARE = 0.76


class Bar(NamedTuple):
    kind: str
    y: float
    height: float


class Chart:
    def __init__(self, slots: list[Slot]) -> None:
        self.slots = slots
        self.slot_seconds = slots[1].start - slots[0].start
        self.completed, self.failed, self.cancelled = (
            sum(counts) for counts in list(zip(*slots, strict=True))[1:]
        )
        self.peak = max(slot.completed + slot.failed + slot.cancelled for slot in slots)
        self.step = 100 / len(slots)
        self.bar_width = self.step * _BAR_SHARE

    def bars(self, slot: Slot) -> Iterator[Bar]:
        """From the bottom up, failures first, so that they share a base line."""
        top = 100.0
        for kind in ("failed", "cancelled", "completed"):
            if count := getattr(slot, kind):
                height = max(count / self.peak * (100 - 2 * _LEAST_HEIGHT), _LEAST_HEIGHT)
                top -= height
                yield Bar(kind, round(top, 2), round(height, 2))
