"""A run's signals that no wait has taken."""

from dataclasses import dataclass
from heapq import heapify, heappop, heappush


@dataclass(slots=True)
class Signal:
    """Its payload is stored under its number, which counts the run's signals."""

    number: int
    name: str
    size: int
    id: str | None = None
    sent_at: float = 0.0
    unread: bool = True
    # Why a workflow set it aside, as UTF-8. It then stays unread, and goes to no wait.
    refusal: bytes | None = None
    # When the wait that had taken it was deleted, and its payload with that. Only its id is still of use.
    spent_at: float | None = None
    # Its run's version when its row last changed.
    version: int = 0


class UnreadSignals:
    """It finds the oldest signal of a name, and the oldest of all, without going through the others."""

    __slots__ = ("_by_name", "_by_number", "_numbers")

    def __init__(self) -> None:
        self._by_number: dict[int, Signal] = {}
        # Heaps of numbers. A signal that has been removed stays in them until it comes to the top.
        self._by_name: dict[str, list[int]] = {}
        self._numbers: list[int] = []

    def __len__(self) -> int:
        return len(self._by_number)

    def __contains__(self, name: object) -> bool:
        return name in self._by_name

    def has_before(self, arrival: float) -> bool:
        return bool(self._numbers) and self._numbers[0] < arrival

    def add(self, signal: Signal) -> None:
        self._by_number[signal.number] = signal
        heappush(self._by_name.setdefault(signal.name, []), signal.number)
        heappush(self._numbers, signal.number)

    def take_oldest(self, name: str) -> Signal:
        signal = self.take(self._by_name[name][0])
        assert signal is not None
        return signal

    def take(self, number: int) -> Signal | None:
        signal = self._by_number.pop(number, None)
        if signal is not None:
            self._drop_removed(self._numbers)
            self._drop_removed(of_name := self._by_name[signal.name])
            if not of_name:
                del self._by_name[signal.name]
        return signal

    def _drop_removed(self, heap: list[int]) -> None:
        # Behind a signal that nobody ever reads, the removed ones would pile up.
        if len(heap) > 2 * len(self._by_number) + 16:
            heap[:] = set(filter(self._by_number.__contains__, heap))
            heapify(heap)
        while heap and heap[0] not in self._by_number:
            heappop(heap)
