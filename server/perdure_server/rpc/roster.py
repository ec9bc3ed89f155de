"""Which workers are asking this server for work. It belongs to the event loop."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from perdure.v1 import worker_service_pb2
from perdure_server.engine.polls import Poll

# Workers with no room check in every third of a lease period; this keeps a tiny period from hiding them.
_LEAST_MEMORY_SECONDS = 5


@dataclass
class Member:
    app: str
    worker_id: str
    handlers: list[str]
    last_seen: float
    poll: Poll | None


class Roster:
    def __init__(self, lease_seconds: float) -> None:
        self._memory = max(lease_seconds, _LEAST_MEMORY_SECONDS)
        self._members: dict[tuple[str, ...], Member] = {}
        self._prune_at = 0.0

    def waiting_poll(self, app: str, request: worker_service_pb2.LeaseRequest) -> Poll | None:
        """The call that this worker's session has open."""
        member = self._members.get(_key(app, request)) if request.session_id else None
        return member.poll if member else None

    @contextmanager
    def attend(self, request: worker_service_pb2.LeaseRequest, poll: Poll) -> Iterator[None]:
        """The worker is present during the call, and for a while after it unless it hung up."""
        key = _key(poll.app, request)
        member = Member(
            poll.app, request.worker_id, [queue.handler for queue in poll.offers], time.time(), poll
        )
        self._members[key] = member
        if member.last_seen > self._prune_at:
            self._prune()

        try:
            yield
        except BaseException:
            if self._members.get(key) is member:
                del self._members[key]
            raise
        member.poll, member.last_seen = None, time.time()

    def members(self, app: str) -> list[Member]:
        self._prune()
        return [member for member in self._members.values() if member.app == app and member.handlers]

    def served(self, app: str) -> frozenset[str]:
        return frozenset(handler for member in self.members(app) for handler in member.handlers)

    def _prune(self) -> None:
        now = time.time()
        self._prune_at = now + self._memory
        self._members = {
            key: member
            for key, member in self._members.items()
            if member.poll is not None or member.last_seen > now - self._memory
        }


def _key(app: str, request: worker_service_pb2.LeaseRequest) -> tuple[str, ...]:
    if request.session_id:
        return (app, request.session_id)
    return (app, request.worker_id, *(offer.name for offer in request.handlers))
