"""An amount of something, such as memory or threads, that callers share. It belongs to the event loop."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass
from math import inf
from typing import Self

from perdure._shared.errors import Overloaded


@dataclass(slots=True, eq=False)
class Claim:
    """A part of a budget that one flow holds. It is released at the end of a `with` block."""

    budget: "Budget"
    flow: Hashable
    amount: int

    def resize(self, amount: int) -> None:
        """Hold this much instead, whether it fits or not."""
        change, self.amount = amount - self.amount, amount
        if change:
            self.budget.adjust(self.flow, change)

    def release(self) -> None:
        self.resize(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Budget:
    """All flows together hold at most `total`, and each at most `share`. Flows that must wait take turns.

    A claim that is larger than either bound is granted once it is alone. A flow may always hold `floor`, so
    that its small calls pass however busy the others are. Once claims that add up to `backlog` are waiting,
    more are refused. `what` says in a refusal what there is too much of.
    """

    def __init__(
        self, what: str, *, share: float, total: float = inf, floor: int = 0, backlog: float = inf
    ) -> None:
        self._what = what
        self._share, self._total, self._floor, self._backlog = share, total, floor, backlog
        self._held: dict[Hashable, int] = {}
        self._used = self._wanted = 0
        self._queues: OrderedDict[Hashable, deque[tuple[int, asyncio.Future[Claim]]]] = OrderedDict()

    def has_room(self, flow: Hashable, amount: int) -> bool:
        """Whether a claim would be granted at once."""
        if self._is_within_floor(flow, amount):
            return True
        # A flow that is waiting for the total goes first, or a large claim might never be granted.
        is_next = flow not in self._queues and self._next_flow() is None
        return is_next and self._fits_share(flow, amount) and self._fits_total(amount)

    def is_over_share(self, flow: Hashable) -> bool:
        return self._held.get(flow, 0) > self._share

    def charge(self, flow: Hashable, amount: int) -> Claim:
        """Count what is in use already, whether it fits or not."""
        claim = Claim(self, flow, 0)
        claim.resize(amount)
        return claim

    def take_now(self, flow: Hashable, amount: int) -> Claim:
        """Raises `Overloaded` unless there is room."""
        if not self.has_room(flow, amount):
            raise self.refusal()
        return self.charge(flow, amount)

    async def take(self, flow: Hashable, amount: int = 1) -> Claim:
        """Wait for room. Raises `Overloaded` if too much is waiting already."""
        if self.has_room(flow, amount):
            return self.charge(flow, amount)
        if self._wanted >= self._backlog:
            raise self.refusal()

        granted: asyncio.Future[Claim] = asyncio.get_running_loop().create_future()
        self._queues.setdefault(flow, deque()).append((amount, granted))
        self._wanted += amount
        try:
            # The shield keeps a cancelled waiter's future open, so that the two cases below are the only ones.
            return await asyncio.shield(granted)
        except asyncio.CancelledError:
            if granted.done():
                granted.result().release()
            else:
                self._dequeue(flow, amount, granted)
                self._grant()
            raise

    def refusal(self) -> Overloaded:
        return Overloaded(f"the server is overloaded: it has too many {self._what}")

    def adjust(self, flow: Hashable, change: int) -> None:
        """Only a `Claim` calls this."""
        self._used += change
        if held := self._held.pop(flow, 0) + change:
            self._held[flow] = held
        if change < 0 and self._queues:
            self._grant()

    def _grant(self) -> None:
        while (flow := self._next_flow()) is not None:
            amount, granted = self._queues[flow][0]
            if not self._fits_total(amount):
                return
            self._queues.move_to_end(flow)
            self._dequeue(flow, amount, granted)
            granted.set_result(self.charge(flow, amount))

    def _dequeue(self, flow: Hashable, amount: int, granted: asyncio.Future[Claim]) -> None:
        self._wanted -= amount
        self._queues[flow].remove((amount, granted))
        if not self._queues[flow]:
            del self._queues[flow]

    def _next_flow(self) -> Hashable | None:
        """The first in turn of the flows that are waiting for the total, rather than for their own share."""
        for flow, queue in self._queues.items():
            if self._fits_share(flow, queue[0][0]):
                return flow
        return None

    def _is_within_floor(self, flow: Hashable, amount: int) -> bool:
        return self._held.get(flow, 0) + amount <= self._floor

    def _fits_share(self, flow: Hashable, amount: int) -> bool:
        return flow not in self._held or self._held[flow] + amount <= self._share

    def _fits_total(self, amount: int) -> bool:
        return not self._used or self._used + amount <= self._total
