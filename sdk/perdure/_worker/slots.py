"""The attempts that a worker holds. Each takes a slot until its handler stops and its result is answered.

An attempt whose handler is stuck gives its slot up early, but still counts against that handler's own cap,
which may stand for a resource that it is still using.
"""

import os
import threading
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from perdure._shared import limits
from perdure._shared.auto_reset_event import AutoResetEvent
from perdure._worker.attempt import Attempt
from perdure.v1 import worker_service_pb2 as wire

# How many stuck attempts a worker holds beside its slots. Any more keep theirs, which bounds its threads.
_MAX_STUCK = 100


class Reservation(NamedTuple):
    """A request for tasks, and the room that is held for them under each handler's own cap."""

    request: wire.LeaseRequest
    held: Mapping[str, int]


class Slots:
    def __init__(self, size: int, worker_id: str) -> None:
        self._size = size
        self._lock = threading.Lock()
        self._attempts: set[Attempt] = set()
        self._stuck: set[Attempt] = set()
        # One heartbeat must be able to name every attempt.
        self._max_stuck = min(_MAX_STUCK, limits.LEASES_PER_CALL - size)
        # For the handlers that have a cap: what is neither taken nor claimed.
        self._room: dict[str, int] = {}
        self._request = wire.LeaseRequest(
            worker_id=worker_id, session_id=os.urandom(12).hex(), shares_contexts=True
        )

        self.is_closed = False
        # This counts the changes to the offers, so that the server can be told of each.
        self.offers_version = 0
        # Rung when there may be room to ask for, if `wants_room` is set.
        self.freed = AutoResetEvent()
        self.wants_room = True
        self.occupied = AutoResetEvent()

    def offer(self, offer: wire.HandlerOffer, cap: int | None) -> None:
        self._request.handlers.append(offer)
        if cap is not None:
            self._room[offer.name] = cap

    def has_room_for(self, handler: str) -> bool:
        return self._room[handler] > 0

    def attempts(self) -> list[Attempt]:
        with self._lock:
            return list(self._attempts)

    def request(self, max_tasks: int) -> wire.LeaseRequest:
        request = wire.LeaseRequest()
        request.CopyFrom(self._request)
        request.max_tasks = max_tasks
        return request

    def reserve_free(self) -> Reservation:
        with self._lock:
            free = self._size - len(self._attempts) + self._without_slots(self._stuck)
        return self._reserve(free, ())

    def reserve_in_place_of(self, leaving: Collection[Attempt]) -> Reservation:
        """For the slots of attempts that have stopped, and that need only their answer."""
        with self._lock:
            slotless = self._without_slots(self._stuck) - self._without_slots(self._stuck.difference(leaving))
        return self._reserve(len(leaving) - slotless, leaving)

    def note_stuck(self, attempt: Attempt) -> bool:
        """Return whether the attempt gives up its slot."""
        with self._lock:
            attempt.is_stuck = True
            if attempt in self._attempts:
                self._stuck.add(attempt)
            self._update_blocked_by()
            gives_up_slot = len(self._stuck) <= self._max_stuck
        self.freed.set()
        return gives_up_slot

    def settle(
        self,
        reservation: Reservation | None = None,
        *,
        granted: Sequence[Attempt] = (),
        acknowledged: Sequence[Attempt] = (),
        stopped: Sequence[Attempt] = (),
    ) -> None:
        """End a claim, and free the slots of those that are done. It is one move, so no room is asked for twice."""
        with self._lock:
            self._attempts.update(granted)
            for attempt in acknowledged:
                attempt.acknowledged = True
            freed = [
                each
                for each in (*acknowledged, *stopped)
                if each.stopped and each.acknowledged and each in self._attempts
            ]
            self._attempts.difference_update(freed)
            if not self._stuck.isdisjoint(freed):
                self._stuck.difference_update(freed)
                self._update_blocked_by()

            if self._room:
                change = Counter(reservation.held if reservation else {})
                change.update(each.handler for each in freed)
                change.subtract(each.handler for each in granted)
                for handler in change.keys() & self._room.keys():
                    self._room[handler] += change[handler]

        for attempt in freed:
            attempt.outbox.detach()
        if granted:
            self.occupied.set()
        if self.wants_room:
            self.freed.set()

    def _without_slots(self, stuck: Collection[Attempt]) -> int:
        return min(len(stuck), self._max_stuck)

    def _update_blocked_by(self) -> None:
        """Say in each offer which stuck handler, if any, is taking room that it could use."""
        stuck = Counter(attempt.handler for attempt in self._stuck)
        blocks_all = stuck.most_common(1)[0][0] if len(self._stuck) > self._max_stuck else ""
        for offer in self._request.handlers:
            blocker = offer.name if offer.name in stuck and offer.name in self._room else blocks_all
            if blocker != offer.blocked_by:
                offer.blocked_by = blocker
                self.offers_version += 1
                self.freed.set()

    def _reserve(self, count: int, leaving: Collection[Attempt]) -> Reservation:
        request, held = self.request(0 if self.is_closed else count), {}
        request.held_tasks = max(len(self._attempts) - len(self._stuck) - len(leaving), 0)
        if self._room:
            given_up = Counter(each.handler for each in leaving)
            with self._lock:
                for offer in request.handlers:
                    if (name := offer.name) in self._room:
                        offer.max_tasks = min(self._room[name] + given_up[name], request.max_tasks)
                        held[name] = max(offer.max_tasks - given_up[name], 0)
                        self._room[name] -= held[name]
        return Reservation(request, held)
