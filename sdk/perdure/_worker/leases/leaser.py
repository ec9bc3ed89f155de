"""Asks the server for tasks, in a long poll, whenever the worker has free slots."""

import time
from collections.abc import Callable, Sequence
from concurrent import futures

from perdure._rpc import first_release
from perdure._rpc.transport import Connection, Sent
from perdure._shared.auto_reset_event import AutoResetEvent
from perdure._shared.errors import PerdureError, Unavailable
from perdure._util.worker_log import log
from perdure._worker.attempt import Attempt
from perdure._worker.slots import Reservation, Slots
from perdure.v1 import worker_service_pb2 as wire
from perdure.v1.run_service_pb2 import GetServerInfoRequest

# The type of `Worker._accept`. It takes the slots that were reserved for a request, the tasks that the server
# sent for it, and the attempts whose results were acknowledged. It returns an event that is set once the
# event loop has begun the tasks.
Accept = Callable[[Reservation | None, Sequence[wire.Task], Sequence[Attempt]], AutoResetEvent]

_WAIT_SECONDS = 30
# A worker with no free slot still calls this often, so that the server knows that it is alive.
_CHECK_IN_SECONDS = 2
_PAUSE_SECONDS = 0.2
_REFUSED_PAUSE_SECONDS = 1
_LAST_CALL_SECONDS = 1


class Leaser:
    def __init__(self, connection: Connection, slots: Slots, accept: Accept) -> None:
        self._connection = connection
        self._slots = slots
        self._accept = accept
        self._stop_by: float | None = None
        self._problem: PerdureError | None = None
        self._offers_version = 0
        self._is_server_checked = False

    def stop(self) -> None:
        self._stop_by = self._stop_by or time.monotonic() + _LAST_CALL_SECONDS
        self._slots.freed.set()

    def run(self) -> None:
        check_in_at = 0.0
        while not self._stop_by:
            self._slots.wants_room = True
            self._offers_version = self._slots.offers_version
            reservation = self._slots.reserve_free()
            if not reservation.request.max_tasks and (pause := check_in_at - time.monotonic()) > 0:
                self._slots.freed.wait(pause)
                continue

            try:
                tasks: Sequence[wire.Task] = self._request_tasks(reservation.request).tasks
            except PerdureError as error:
                self._slots.settle(reservation)
                self._note_problem(error)
                continue

            # Ask for nothing more while the event loop is blocked, so that other workers get the tasks.
            started = self._accept(reservation, tasks, ())
            while not started.wait(_PAUSE_SECONDS) and not self._stop_by:
                pass
            check_in_at = time.monotonic() + _CHECK_IN_SECONDS
        self._end_long_poll()

    def _request_tasks(self, request: wire.LeaseRequest) -> wire.LeaseResponse:
        if not self._is_server_checked:
            self._check_server()
            if self._stop_by:
                return wire.LeaseResponse()

        # After an error, ask for an immediate answer, so that the worker learns at once that the server is back.
        request.wait_seconds = 0 if self._problem else _WAIT_SECONDS
        left_out = [
            each.name for each in request.handlers if each.HasField("max_tasks") and not each.max_tasks
        ]
        self._slots.wants_room = bool(left_out)

        call = self._connection.begin("Lease", request)
        call.answer.add_done_callback(lambda _: self._slots.freed.set())
        self._await(call, left_out if request.max_tasks else [])

        response = wire.LeaseResponse.FromString(call.answer.result())
        if self._problem:
            self._problem = None
            log.info("connected to the server at %s", self._connection.address)
        return response

    def _check_server(self) -> None:
        """Raise if the server is of the first release, which would run workflows and retries by its own rules."""
        call = self._connection.begin("GetServerInfo", GetServerInfoRequest())
        call.answer.add_done_callback(lambda _: self._slots.freed.set())
        self._await(call, [])
        with first_release.refusing_first_release("part of what this worker reports"):
            call.answer.result()
        self._is_server_checked = True

    def _await(self, call: Sent, left_out: list[str]) -> None:
        """Wait for the answer to a task request.

        End the request early if the worker stops, if what it tells the server about its handlers changes, or
        if a handler in `left_out` gets room. Those are the handlers that had no free slot when the request
        was made.
        """
        while not call.answer.done():
            is_outdated = self._offers_version != self._slots.offers_version
            if self._stop_by and time.monotonic() > self._stop_by:
                call.give_up("the worker is stopping")
            elif self._stop_by or is_outdated or any(map(self._slots.has_room_for, left_out)):
                self._end_long_poll()
                self._slots.freed.wait(_PAUSE_SECONDS)
            else:
                self._slots.freed.wait()

    def _end_long_poll(self) -> None:
        """Make the server answer this worker's open task request, by sending a new request for no tasks."""
        request = self._slots.request(max_tasks=0)
        if self._stop_by:
            del request.handlers[:]
        futures.wait([self._connection.begin("Lease", request).answer], _LAST_CALL_SECONDS / 2)

    def _note_problem(self, error: PerdureError) -> None:
        if self._stop_by:
            return
        if isinstance(error, Unavailable):
            if not isinstance(self._problem, Unavailable):
                log.warning("%s; trying again until it answers", error)
            time.sleep(_PAUSE_SECONDS)
        else:
            if str(error) != str(self._problem):
                log.error("the server refuses this worker: %s", error)
            time.sleep(_REFUSED_PAUSE_SECONDS)
        self._problem = error
