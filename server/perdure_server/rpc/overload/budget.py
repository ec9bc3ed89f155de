"""Divides a limited resource, such as memory or threads, fairly among callers. Only the event loop may use it."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass
from math import inf
from typing import Self

from perdure._shared.errors import Overloaded

# None can't stand for no caller, since it is the fairness key of the server's own work.
_NOBODY = object()


@dataclass(slots=True, eq=False)
class Reservation:
    """An amount that a caller has taken from a budget. As a context manager, it is released when the block ends."""

    budget: "Budget"
    fairness_key: Hashable
    amount: int

    def resize(self, amount: int) -> None:
        """Change the reserved amount, even if the new amount exceeds the budget."""
        change, self.amount = amount - self.amount, amount
        if change:
            self.budget.adjust(self.fairness_key, change)

    def release(self) -> None:
        self.resize(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Budget:
    """A weighted semaphore that is shared fairly among callers, which are told apart by their fairness keys.

    All callers together may reserve at most `total`, and each at most `share`. Callers that must wait are served
    round-robin. A reservation that is larger than either limit is granted once nothing else counts against that
    limit.

    A caller may always reserve up to `floor`, so that its small calls get through however busy the others are. Once
    the amounts being waited for add up to `backlog`, a caller that would have to wait is refused instead. `what`
    names the resource in that refusal.
    """

    def __init__(
        self, what: str, *, share: float, total: float = inf, floor: int = 0, backlog: float = inf
    ) -> None:
        self._what = what
        self._share, self._total, self._floor, self._backlog = share, total, floor, backlog
        self._reserved: dict[Hashable, int] = {}
        self._used = self._wanted = 0
        self._queues: OrderedDict[Hashable, deque[tuple[int, asyncio.Future[Reservation]]]] = OrderedDict()

    def has_room(self, fairness_key: Hashable, amount: int) -> bool:
        """Whether the caller could reserve this amount without waiting."""
        if self._is_within_floor(fairness_key, amount):
            return True
        # Do not overtake this caller's own waiting reservations, or a caller that is waiting only for room in
        # `total`. Otherwise a stream of small reservations could keep a large one waiting for ever.
        is_next = fairness_key not in self._queues and self._next_caller() is _NOBODY
        return is_next and self._fits_share(fairness_key, amount) and self._fits_total(amount)

    def is_over_share(self, fairness_key: Hashable) -> bool:
        return self._reserved.get(fairness_key, 0) > self._share

    def charge(self, fairness_key: Hashable, amount: int) -> Reservation:
        """Reserve an amount at once, even beyond the budget. This is for a resource that is already in use."""
        reservation = Reservation(self, fairness_key, 0)
        reservation.resize(amount)
        return reservation

    def take_now(self, fairness_key: Hashable, amount: int) -> Reservation:
        """Reserve an amount without waiting. Raises `Overloaded` if there is no room for it."""
        if not self.has_room(fairness_key, amount):
            raise self.refusal()
        return self.charge(fairness_key, amount)

    async def take(self, fairness_key: Hashable, amount: int = 1) -> Reservation:
        """Reserve an amount, waiting until there is room. Raises `Overloaded` if too much is already waiting."""
        if self.has_room(fairness_key, amount):
            return self.charge(fairness_key, amount)
        if self._wanted >= self._backlog:
            raise self.refusal()

        granted: asyncio.Future[Reservation] = asyncio.get_running_loop().create_future()
        self._queues.setdefault(fairness_key, deque()).append((amount, granted))
        self._wanted += amount
        try:
            # The shield keeps `granted` from being cancelled with this task, so below it is either granted or still
            # queued.
            return await asyncio.shield(granted)
        except asyncio.CancelledError:
            if granted.done():
                granted.result().release()
            else:
                self._dequeue(fairness_key, amount, granted)
                self._grant()
            raise

    def refusal(self) -> Overloaded:
        return Overloaded(f"the server is overloaded: it has too many {self._what}")

    def adjust(self, fairness_key: Hashable, change: int) -> None:
        """Change how much a caller has reserved, and grant the waiting reservations that then fit.

        Only `Reservation.resize` calls this.
        """
        self._used += change
        if reserved := self._reserved.pop(fairness_key, 0) + change:
            self._reserved[fairness_key] = reserved
        if change < 0 and self._queues:
            self._grant()

    def _grant(self) -> None:
        while (fairness_key := self._next_caller()) is not _NOBODY:
            amount, granted = self._queues[fairness_key][0]
            if not self._fits_total(amount):
                return
            self._queues.move_to_end(fairness_key)
            self._dequeue(fairness_key, amount, granted)
            granted.set_result(self.charge(fairness_key, amount))

    def _dequeue(self, fairness_key: Hashable, amount: int, granted: asyncio.Future[Reservation]) -> None:
        self._wanted -= amount
        self._queues[fairness_key].remove((amount, granted))
        if not self._queues[fairness_key]:
            del self._queues[fairness_key]

    def _next_caller(self) -> Hashable:
        """Return the next waiting caller in round-robin order, skipping those that have used up their own share."""
        for fairness_key, queue in self._queues.items():
            if self._fits_share(fairness_key, queue[0][0]):
                return fairness_key
        return _NOBODY

    def _is_within_floor(self, fairness_key: Hashable, amount: int) -> bool:
        return self._reserved.get(fairness_key, 0) + amount <= self._floor

    def _fits_share(self, fairness_key: Hashable, amount: int) -> bool:
        return fairness_key not in self._reserved or self._reserved[fairness_key] + amount <= self._share

    def _fits_total(self, amount: int) -> bool:
        return not self._used or self._used + amount <= self._total
