"""A worker's request for tasks, validated and indexed for matching."""

from collections.abc import Sequence
from typing import NamedTuple

from perdure._shared import limits, truncation, validation
from perdure._shared.errors import InvalidRequest
from perdure.v1 import worker_service_pb2 as wire
from perdure_server.core.attempts.leases import Offer


class Queue(NamedTuple):
    """Names a task queue. Each handler of each application has one."""

    app: str
    handler: str


class HandlerSet:
    """The handlers that a worker offers. They seldom change, so one instance is reused across the worker's requests."""

    def __init__(self, app: str, handlers: Sequence[wire.HandlerOffer]) -> None:
        validation.check_count(len(handlers), limits.HANDLERS_PER_WORKER, "handlers")
        for each in handlers:
            _check(each)

        # Copy the messages, because a reference to any part of a protobuf request keeps the whole request in memory.
        self.messages = handlers = wire.LeaseRequest(handlers=handlers).handlers
        self.offers = {Queue(app, each.name): Offer.of(each) for each in handlers}
        self.handlers = [queue.handler for queue in self.offers]
        # The most tasks that the worker accepts from each queue, for the handlers that have such a limit.
        self.caps = {Queue(app, each.name): each.max_tasks for each in handlers if each.HasField("max_tasks")}
        self.blocked_by = {each.name: each.blocked_by for each in handlers if each.blocked_by}
        # The queues from which the worker can take a task now.
        self.queues = [queue for queue in self.offers if self.caps.get(queue) != 0]


class TaskRequest:
    """One request for up to `max_tasks` tasks. It comes as a long poll, or together with a report of results."""

    def __init__(self, app: str, request: wire.LeaseRequest, known: HandlerSet | None = None) -> None:
        validation.check_name(request.worker_id, "worker_id")
        validation.check_text(request.session_id, "session_id")
        self.app = app
        self.worker_id = request.worker_id
        self.session = (app, request.session_id or request.worker_id)
        self.shares_contexts = request.shares_contexts
        self.held_tasks = request.held_tasks

        self.max_tasks = request.max_tasks if request.HasField("max_tasks") else 1
        if self.max_tasks < 0:
            raise InvalidRequest("max_tasks must be at least 0")
        if self.max_tasks and not request.handlers:
            raise InvalidRequest('handlers is empty: name at least one, as in [{"name": "greet"}]')

        is_known = known is not None and known.messages == request.handlers
        self.handler_set = known if known is not None and is_known else HandlerSet(app, request.handlers)


def _check(offer: wire.HandlerOffer) -> None:
    try:
        validation.check_name(offer.name, "name")
        if offer.blocked_by:
            validation.check_name(offer.blocked_by, "blocked_by")
        validation.check_attempt_options(offer)
        if offer.max_tasks < 0:
            raise InvalidRequest("max_tasks must be at least 0")
    except InvalidRequest as error:
        raise InvalidRequest(f"handler {truncation.quoted(offer.name)}: {error}") from None
