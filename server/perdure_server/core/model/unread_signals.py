"""A run's signals that no wait has taken."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from heapq import heapify, heappop, heappush


class CallState(StrEnum):
    """Whether a call has its answer, and which. The first three answers have an ANSWER payload."""

    OPEN = "OPEN"
    REPLIED = "REPLIED"
    REFUSED = "REFUSED"
    # The payload did not fit the type that the code expects.
    INVALID = "INVALID"
    # The code will never answer, because the run has ended or because the workflow has continued as new.
    RUN_ENDED = "RUN_ENDED"
    CONTINUED = "CONTINUED"


@dataclass(slots=True)
class Signal:
    """A signal that a run has accepted, without its payload. A call is a signal whose sender awaits an answer."""

    # The signal's number in its run, from 1, in order of arrival. The payload is stored under this number.
    number: int
    name: str
    size: int
    # The sender's id for the signal, by which a duplicate is recognised.
    id: str | None = None
    sent_at: float = 0.0
    unread: bool = True
    # Set if the payload did not fit a workflow's wait: the reason, as UTF-8. The signal then stays unread, and no
    # wait gets it.
    refusal: bytes | None = None
    # When `continue_as_new` deleted the wait that had taken the signal, and the payload with it. The row then
    # serves only to recognise duplicates.
    spent_at: float | None = None
    # The run's version when the signal's row last changed.
    version: int = 0
    # A `CallState` if the signal is a call. None leaves the row's value as it is.
    call: str | None = None
    # The signal was sent with a start, so a successor gets it if the run completes without reading it.
    came_with_start: bool = False


class UnreadSignals:
    """The signals that waits can take. The oldest signal, overall or of one name, is found without a scan."""

    __slots__ = ("_by_name", "_by_number", "_numbers")

    def __init__(self) -> None:
        self._by_number: dict[int, Signal] = {}
        # Heaps of signal numbers. The number of a taken signal stays in a heap until it reaches the top.
        self._by_name: dict[str, list[int]] = {}
        self._numbers: list[int] = []

    def __len__(self) -> int:
        return len(self._by_number)

    def __contains__(self, name: object) -> bool:
        return name in self._by_name

    def __iter__(self) -> Iterator[Signal]:
        """Yield the signals in no particular order."""
        return iter(self._by_number.values())

    def has_before(self, arrival: float) -> bool:
        """Return whether any unread signal has a number below `arrival`, and so came first. See `Step.arrival`."""
        return bool(self._numbers) and self._numbers[0] < arrival

    def add(self, signal: Signal) -> None:
        self._by_number[signal.number] = signal
        heappush(self._by_name.setdefault(signal.name, []), signal.number)
        heappush(self._numbers, signal.number)

    def take_oldest(self, names: Iterable[str]) -> Signal:
        """Remove and return the oldest signal that has any of these names. There must be one."""
        signal = self.take(min(self._by_name[name][0] for name in names if name in self._by_name))
        assert signal is not None
        return signal

    def take(self, number: int) -> Signal | None:
        """Remove and return the signal with this number, or return None if it is not here."""
        signal = self._by_number.pop(number, None)
        if signal is not None:
            self._drop_removed(self._numbers)
            self._drop_removed(of_name := self._by_name[signal.name])
            if not of_name:
                del self._by_name[signal.name]
        return signal

    def _drop_removed(self, heap: list[int]) -> None:
        # If the oldest signal is never read, the numbers of taken signals never reach the top, so compact the heap.
        if len(heap) > 2 * len(self._by_number) + 16:
            heap[:] = set(filter(self._by_number.__contains__, heap))
            heapify(heap)
        while heap and heap[0] not in self._by_number:
            heappop(heap)
