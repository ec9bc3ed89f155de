"""Tracks the workers that are asking this server for tasks. Only the event loop may use it, apart from `local`."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

from perdure._shared.limits import KIB, MIB
from perdure.v1 import worker_service_pb2
from perdure_server.engine.commands.worker_commands import Lease
from perdure_server.engine.dispatch.task_requests import HandlerSet, TaskRequest
from perdure_server.rpc.auth.access import Caller
from perdure_server.rpc.overload.budget import Budget, Reservation
from perdure_server.store.queries.live_workers import LiveWorker, LocalWorkers
from perdure_server.store.queries.offered_handlers import MOST_PER_APP, Offers

# A worker is remembered for a lease period after its last call, but for at least this long. With a very short lease
# period, a busy worker would otherwise drop out of the list between its calls.
_LEAST_REMEMBER_SECONDS = 5
# A busy worker has no call open whose end would show its death, but it calls at least every third of a lease period.
_OVERDUE_SHARE, _LEAST_OVERDUE_SECONDS = 0.4, 3
# The memory that a registered worker takes, and that each of its handlers takes, besides the bytes of its offers.
_WORKER_BYTES, _HANDLER_BYTES = 2 * KIB, 900


@dataclass
class _RegisteredWorker:
    app: str
    worker_id: str
    sdk: str
    handler_set: HandlerSet
    last_seen: float
    # The worker's waiting Lease call. None between calls.
    call: Lease | None
    # The memory reserved for this entry between Lease calls. During a call, it is counted with the call.
    reservation: Reservation | None = None

    def listed(self) -> LiveWorker:
        offered = self.handler_set
        return LiveWorker(
            self.worker_id,
            offered.handlers,
            self.last_seen,
            offered.blocked_by,
            self.sdk,
            offered.abilities,
            offered.functions,
        )

    def release(self) -> None:
        if self.reservation:
            self.reservation.release()


class WorkerRegistry:
    def __init__(self, server: str, lease_seconds: float) -> None:
        self._remember_seconds = max(lease_seconds, _LEAST_REMEMBER_SECONDS)
        self._workers: dict[tuple[str, ...], _RegisteredWorker] = {}
        self._memory = Budget("workers", share=8 * MIB, total=24 * MIB)
        self._prune_at = 0.0
        # The handlers of the workers that have gone since `take_offers`, and an event that says there are some.
        self._offers: dict[str, dict[str, float]] = {}
        self.has_offers = asyncio.Event()
        # This server's id among the servers that share the database.
        self.server = server
        # Set when a worker appears or changes its handlers, and when it is dropped at the end of a Lease call. It
        # is not set when a worker expires.
        self.changed = asyncio.Event()
        # The server is stopping, and no longer tells the others of its workers.
        self.is_closed = False
        # The applications in which a worker has appeared. Whoever has dealt with one removes it.
        self.apps_with_newcomers: set[str] = set()

    def task_request(self, app: str, request: worker_service_pb2.LeaseRequest) -> TaskRequest:
        worker = self._workers.get(_key(app, request))
        return TaskRequest(app, request, worker.handler_set if worker else None)

    def waiting_call(self, app: str, request: worker_service_pb2.LeaseRequest) -> Lease | None:
        """Return the Lease call that this worker's session has waiting, if any."""
        worker = self._workers.get(_key(app, request)) if request.session_id else None
        return worker.call if worker else None

    @contextmanager
    def register(
        self, caller: Caller, request: worker_service_pb2.LeaseRequest, call: Lease
    ) -> Iterator[None]:
        """List a worker for the length of its Lease call.

        The worker stays listed for a while afterwards, unless the call was cancelled or the registry is full.
        """
        key = _key(call.app, request)
        worker = _RegisteredWorker(
            call.app, request.worker_id, caller.version.sdk, call.task_request.handler_set, time.time(), call
        )
        before = self._workers.get(key)
        if before is None or before.handler_set.abilities != worker.handler_set.abilities:
            self.changed.set()
            self.apps_with_newcomers.add(call.app)
            if before is not None:
                self._note_offers(before, worker.last_seen)
        elif before.handler_set.blocked_by != worker.handler_set.blocked_by:
            self.changed.set()
        if before is not None:
            before.release()
        self._workers[key] = worker
        if worker.last_seen > self._prune_at:
            self._prune()

        try:
            yield
            size = _WORKER_BYTES + request.ByteSize() + _HANDLER_BYTES * len(worker.handler_set.handlers)
            if self._workers.get(key) is worker and self._memory.has_room(caller.fairness_key, size):
                worker.call, worker.last_seen = None, time.time()
                worker.reservation = self._memory.charge(caller.fairness_key, size)
        finally:
            if self._workers.get(key) is worker and worker.reservation is None:
                del self._workers[key]
                self._note_offers(worker, time.time())
                self.changed.set()

    def local(self, app: str) -> LocalWorkers:
        """Any thread may call this."""
        return LocalWorkers(self.server, [each.listed() for each in self._live() if each.app == app])

    def take_offers(self, *, of_all: bool) -> Offers:
        """Return the handlers of the workers that have gone since the last call. `of_all` adds the live ones."""
        self._prune()
        for worker in self._live() if of_all else ():
            self._note_offers(worker, worker.last_seen)
        taken, self._offers = self._offers, {}
        self.has_offers.clear()
        return taken

    def overdue(self, app: str) -> set[str]:
        """Return the ids of the listed workers that have missed a call, and so may have died."""
        since = time.time() - max(self._remember_seconds * _OVERDUE_SHARE, _LEAST_OVERDUE_SECONDS)
        of_app = [each for each in self._live() if each.app == app]
        heard = {each.worker_id for each in of_app if each.call is not None or each.last_seen > since}
        return {each.worker_id for each in of_app} - heard

    def by_app(self) -> dict[str, list[LiveWorker]]:
        self._prune()
        found: dict[str, list[LiveWorker]] = {}
        for worker in self._live():
            found.setdefault(worker.app, []).append(worker.listed())
        return found

    def _live(self) -> list[_RegisteredWorker]:
        since = time.time() - self._remember_seconds
        return [
            each
            for each in self._workers.copy().values()
            if each.handler_set.handlers and (each.call is not None or each.last_seen > since)
        ]

    def _prune(self) -> None:
        now = time.time()
        self._prune_at = now + self._remember_seconds
        for key, worker in list(self._workers.items()):
            if worker.call is None and worker.last_seen <= now - self._remember_seconds:
                self._workers.pop(key).release()
                self._note_offers(worker, worker.last_seen)

    def _note_offers(self, worker: _RegisteredWorker, offered_at: float) -> None:
        noted = self._offers.setdefault(worker.app, {})
        for name in islice(worker.handler_set.handlers, MOST_PER_APP):
            if name in noted or len(noted) < MOST_PER_APP:
                noted[name] = max(noted.get(name, 0), offered_at)
        self.has_offers.set()


def _key(app: str, request: worker_service_pb2.LeaseRequest) -> tuple[str, ...]:
    if request.session_id:
        return (app, request.session_id)
    return (app, request.worker_id, *(offer.name for offer in request.handlers))
