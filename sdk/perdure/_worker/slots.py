"""Counts the worker's free slots, so that it never asks for more tasks than it can run.

An attempt takes a slot until its handler has stopped and its result is acknowledged. A handler is stuck if it
does not stop soon after its token fires. Its attempt then gives its slot up early, but still counts against
that handler's own cap (`@app.handler(slots=)`), because the cap may stand for a resource that is still in
use.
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

# How many stuck attempts may give up their slots. Any more keep their slots, which bounds the worker's threads.
_MAX_STUCK = 100


class Reservation(NamedTuple):
    """A request for tasks. `reserved` is how many slots are set aside for each handler that has a cap."""

    request: wire.LeaseRequest
    reserved: Mapping[str, int]


class Slots:
    def __init__(self, size: int, worker_id: str) -> None:
        self._size = size
        self._lock = threading.Lock()
        self._attempts: set[Attempt] = set()
        self._stuck: set[Attempt] = set()
        # One heartbeat must be able to list every lease: those that have slots, and the stuck ones that do not.
        self._max_stuck = min(_MAX_STUCK, limits.LEASES_PER_CALL - size)
        # For each handler that has a cap: how much of the cap is neither in use nor reserved.
        self._room: dict[str, int] = {}
        self._request = wire.LeaseRequest(
            worker_id=worker_id, session_id=os.urandom(12).hex(), shares_contexts=True
        )

        # The worker is draining, and asks for no more tasks.
        self.is_closed = False
        # Goes up whenever a `HandlerOffer` in the task request changes, so that the leaser sends a new request.
        self.offers_version = 0
        # Wakes the leaser. `settle` sets it only if `wants_room` is true, which means that the leaser is
        # waiting for a free slot.
        self.freed = AutoResetEvent()
        self.wants_room = True
        # Wakes the renewer when there are new attempts.
        self.occupied = AutoResetEvent()

    def offer(self, offer: wire.HandlerOffer, cap: int | None) -> None:
        self._request.handlers.append(offer)
        if cap is not None:
            self._room[offer.name] = cap

    def describe_worker(self, queues: Sequence[str], code_id: str) -> None:
        self._request.queues.extend(queues)
        self._request.code_id = code_id

    def has_room_for(self, handler: str) -> bool:
        return self._room[handler] > 0

    @property
    def is_full(self) -> bool:
        return len(self._attempts) - len(self._stuck) >= self._size

    def attempts(self) -> list[Attempt]:
        with self._lock:
            return list(self._attempts)

    def request(self, max_tasks: int) -> wire.LeaseRequest:
        request = wire.LeaseRequest()
        request.CopyFrom(self._request)
        request.max_tasks = max_tasks
        return request

    def reserve_free(self) -> Reservation:
        """Make a request for as many tasks as there are free slots."""
        with self._lock:
            free = self._size - len(self._attempts) + self._without_slots(self._stuck)
        return self._reserve(max(free, 0), ())

    def reserve_in_place_of(self, leaving: Collection[Attempt]) -> Reservation:
        """Make a request for tasks to take the slots of `leaving`, whose results are about to be reported."""
        with self._lock:
            slotless = self._without_slots(self._stuck) - self._without_slots(self._stuck.difference(leaving))
        return self._reserve(len(leaving) - slotless, leaving)

    def note_stuck(self, attempt: Attempt) -> bool:
        """Mark the attempt as stuck, and return whether it gives up its slot."""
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
        """End a reservation, add the `granted` attempts, and free the slots of attempts that are finished.

        This all happens under one lock, so that another thread never sees room that is about to be taken.
        """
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
                change = Counter(reservation.reserved if reservation else {})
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
        """Return how many of these stuck attempts have given up their slots."""
        return min(len(stuck), self._max_stuck)

    def _update_blocked_by(self) -> None:
        """Set each offer's `blocked_by`, which tells the server that a stuck handler is using slots that it needs.

        A handler with a cap is blocked by its own stuck attempts. Every handler is blocked once so many
        attempts are stuck that they keep their slots.
        """
        stuck = Counter(attempt.handler for attempt in self._stuck)
        blocks_all = stuck.most_common(1)[0][0] if len(self._stuck) > self._max_stuck else ""
        for offer in self._request.handlers:
            blocker = offer.name if offer.name in stuck and offer.name in self._room else blocks_all
            if blocker != offer.blocked_by:
                offer.blocked_by = blocker
                self.offers_version += 1
                self.freed.set()

    def _reserve(self, count: int, leaving: Collection[Attempt]) -> Reservation:
        request, reserved = self.request(0 if self.is_closed else count), {}
        request.held_tasks = max(len(self._attempts) - len(self._stuck) - len(leaving), 0)
        if self._room:
            given_up = Counter(each.handler for each in leaving)
            with self._lock:
                for offer in request.handlers:
                    # The first offer of a workflow is that of its highest version, whose cap counts for all.
                    if (name := offer.name) in self._room and name not in reserved:
                        offer.max_tasks = min(self._room[name] + given_up[name], request.max_tasks)
                        reserved[name] = max(offer.max_tasks - given_up[name], 0)
                        self._room[name] -= reserved[name]
        return Reservation(request, reserved)
