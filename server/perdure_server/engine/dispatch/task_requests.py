"""A worker's request for tasks, validated and indexed for matching."""

from collections.abc import Sequence
from typing import NamedTuple

from perdure._shared import limits, queues, truncation, validation
from perdure._shared.errors import InvalidRequest
from perdure.v1 import worker_service_pb2 as wire
from perdure_server.core.attempts.leases import Offer
from perdure_server.core.graph import routing
from perdure_server.core.model import route as routes
from perdure_server.core.model.route import Abilities
from perdure_server.core.model.stage import Stage


class Queue(NamedTuple):
    """Names a task queue. Each route of each application has one."""

    app: str
    route: str

    @property
    def handler(self) -> str:
        return routes.parse(self.route).handler


class HandlerSet:
    """The handlers that a worker offers. They seldom change, so one instance is reused across the worker's requests."""

    def __init__(self, app: str, request: wire.LeaseRequest) -> None:
        _check_worker(request)
        # Copy the messages, because a reference to any part of a protobuf request keeps the whole request in memory.
        self._request = wire.LeaseRequest(
            worker_id=request.worker_id,
            session_id=request.session_id,
            handlers=request.handlers,
            queues=request.queues,
            code_id=request.code_id,
        )
        by_version = sorted(self._request.handlers, key=lambda each: each.version or 1)
        self._offers = {(each.name, each.version or 1): Offer.of(each, _tags(request)) for each in by_version}
        self.handlers = list(dict.fromkeys(each.name for each in request.handlers))
        newest = {each.name: each for each in by_version}
        self._offers |= {(name, 0): self._offers[name, each.version or 1] for name, each in newest.items()}

        # The most tasks that the worker accepts of each handler that has such a limit.
        self.caps = {name: each.max_tasks for name, each in newest.items() if each.HasField("max_tasks")}
        self.blocked_by = {name: each.blocked_by for name, each in newest.items() if each.blocked_by}
        self.functions = {name: each.function for name, each in newest.items() if each.function}
        self.abilities = _abilities(self._request, by_version)
        # The plain queues from which the worker can take a task now.
        self.queues = [Queue(app, name) for name in self.handlers if self.can_take(name)]

    def is_in(self, request: wire.LeaseRequest) -> bool:
        own = self._request
        return (
            own.handlers == request.handlers
            and own.queues == request.queues
            and (own.worker_id, own.session_id, own.code_id)
            == (request.worker_id, request.session_id, request.code_id)
        )

    def can_take(self, route_text: str) -> bool:
        route = routes.parse(route_text)
        return self.caps.get(route.handler) != 0 and self.abilities.serves(route)

    def offer_for(self, stage: Stage) -> Offer:
        """Return the offer of the version that the stage needs, or else of the highest version."""
        return self._offers[stage.handler, (stage.workflow and routing.required_version(stage)) or 0]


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

        self.handler_set = known if known is not None and known.is_in(request) else HandlerSet(app, request)


def _tags(request: wire.LeaseRequest) -> tuple[str, str]:
    return request.code_id, routes.tag_of(request.session_id or request.worker_id)


def _abilities(request: wire.LeaseRequest, by_version: Sequence[wire.HandlerOffer]) -> Abilities:
    versions: dict[str, list[int]] = {}
    for each in by_version:
        if each.workflow or each.version:
            versions.setdefault(each.name, []).append(each.version or 1)
    listed = list(request.queues)
    return Abilities(
        origins={each.name: each.origin for each in by_version},
        queues=listed,
        missing_queues={
            each.name: each.queue
            for each in {each.name: each for each in by_version}.values()
            if not queues.is_served(each.queue, listed)
        },
        versions=versions,
        workflow_tags=[routes.tag_of(name) for name in versions],
        tags=_tags(request),
    )


def _check_worker(request: wire.LeaseRequest) -> None:
    validation.check_count(len(request.handlers), limits.HANDLERS_PER_WORKER, "handlers")
    validation.check_count(len(request.queues), queues.PER_WORKER, "queues")
    validation.check_digest(request.code_id, "code_id")
    for name in request.queues:
        queues.check_listed(name)
    for each in request.handlers:
        _check(each)


def _check(offer: wire.HandlerOffer) -> None:
    try:
        validation.check_name(offer.name, "name")
        if offer.blocked_by:
            validation.check_name(offer.blocked_by, "blocked_by")
        validation.check_attempt_options(offer)
        validation.check_text(offer.function, "function")
        validation.check_digest(offer.origin, "origin")
        if offer.queue:
            queues.check(offer.queue)
        if offer.version < 0:
            raise InvalidRequest("version must be at least 1")
        if offer.max_tasks < 0:
            raise InvalidRequest("max_tasks must be at least 0")
    except InvalidRequest as error:
        raise InvalidRequest(f"handler {truncation.quoted(offer.name)}: {error}") from None
