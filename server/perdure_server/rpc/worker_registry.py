"""Which workers are asking this server for work. It belongs to the event loop."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from perdure._shared.limits import KIB, MIB
from perdure.v1 import worker_service_pb2
from perdure_server.engine.commands.worker_commands import Lease
from perdure_server.engine.dispatch.task_requests import HandlerSet, TaskRequest
from perdure_server.rpc.access import Caller
from perdure_server.rpc.budget import Budget, Claim
from perdure_server.store.queries.live_workers import LiveWorker, LocalWorkers

# Workers with no room check in every third of a lease period; this keeps a tiny period from hiding them.
_LEAST_MEMORY_SECONDS = 5
# What remembering a worker takes, and each of its handlers, beside the bytes of its offers.
_MEMBER_BYTES, _HANDLER_BYTES = 2 * KIB, 600


@dataclass
class Member:
    app: str
    worker_id: str
    sdk: str
    handler_set: HandlerSet
    last_seen: float
    call: Lease | None
    # What it takes between its calls. During a call it is counted with that call.
    claim: Claim | None = None

    def release(self) -> None:
        if self.claim:
            self.claim.release()


class Roster:
    def __init__(self, server: str, lease_seconds: float) -> None:
        self._memory = max(lease_seconds, _LEAST_MEMORY_SECONDS)
        self._members: dict[tuple[str, ...], Member] = {}
        self._room = Budget("workers", share=8 * MIB, total=24 * MIB)
        self._prune_at = 0.0
        self.server = server
        # Set when a worker comes or goes.
        self.changed = asyncio.Event()

    def task_request(self, app: str, request: worker_service_pb2.LeaseRequest) -> TaskRequest:
        member = self._members.get(_key(app, request))
        return TaskRequest(app, request, member.handler_set if member else None)

    def waiting_call(self, app: str, request: worker_service_pb2.LeaseRequest) -> Lease | None:
        """The call that this worker's session has open."""
        member = self._members.get(_key(app, request)) if request.session_id else None
        return member.call if member else None

    @contextmanager
    def attend(self, caller: Caller, request: worker_service_pb2.LeaseRequest, call: Lease) -> Iterator[None]:
        """The worker is present during the call, and for a while after it unless it hung up or there is no room."""
        key = _key(call.app, request)
        member = Member(
            call.app, request.worker_id, caller.version.sdk, call.task_request.handler_set, time.time(), call
        )
        before = self._members.get(key)
        if before is None or (before.handler_set.handlers, before.handler_set.blocked_by) != (
            member.handler_set.handlers,
            member.handler_set.blocked_by,
        ):
            self.changed.set()
        if before is not None:
            before.release()
        self._members[key] = member
        if member.last_seen > self._prune_at:
            self._prune()

        try:
            yield
            size = _MEMBER_BYTES + request.ByteSize() + _HANDLER_BYTES * len(member.handler_set.handlers)
            if self._members.get(key) is member and self._room.has_room(caller.flow, size):
                member.call, member.last_seen, member.claim = (
                    None,
                    time.time(),
                    self._room.charge(caller.flow, size),
                )
        finally:
            if self._members.get(key) is member and member.claim is None:
                del self._members[key]
                self.changed.set()

    def local(self, app: str) -> LocalWorkers:
        return LocalWorkers(self.server, self.by_app().get(app, []))

    def by_app(self) -> dict[str, list[LiveWorker]]:
        self._prune()
        found: dict[str, list[LiveWorker]] = {}
        for member in self._members.values():
            if member.handler_set.handlers:
                found.setdefault(member.app, []).append(
                    LiveWorker(
                        member.worker_id,
                        member.handler_set.handlers,
                        member.last_seen,
                        member.handler_set.blocked_by,
                        member.sdk,
                    )
                )
        return found

    def _prune(self) -> None:
        now = time.time()
        self._prune_at = now + self._memory
        for key, member in list(self._members.items()):
            if member.call is None and member.last_seen <= now - self._memory:
                self._members.pop(key).release()


def _key(app: str, request: worker_service_pb2.LeaseRequest) -> tuple[str, ...]:
    if request.session_id:
        return (app, request.session_id)
    return (app, request.worker_id, *(offer.name for offer in request.handlers))
