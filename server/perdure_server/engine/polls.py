"""A worker's request for tasks."""

from typing import Any, NamedTuple

from perdure import _limits as limits
from perdure._errors import InvalidRequest
from perdure.v1 import worker_service_pb2 as wire
from perdure_server.engine.commands import Command
from perdure_server.engine.step import Step
from perdure_server.engine.worker_commands import Report


class Queue(NamedTuple):
    app: str
    handler: str


class Poll(Command[wire.LeaseResponse]):
    def __init__(self, app: str, request: wire.LeaseRequest) -> None:
        super().__init__(app)
        _check(request)
        self.worker_id = request.worker_id
        self.session = request.session_id or request.worker_id
        self.room = request.max_tasks if request.HasField("max_tasks") else 1
        self.offers = {Queue(app, offer.name): offer for offer in request.handlers}
        self.rooms = {
            queue: min(offer.max_tasks, self.room) if offer.HasField("max_tasks") else self.room
            for queue, offer in self.offers.items()
        }
        self.queues = [queue for queue, room in self.rooms.items() if room > 0]

    def answer(self, step: Step) -> None:
        """The dispatcher answers, when it has tasks."""

    def give_up(self) -> wire.LeaseResponse:
        return wire.LeaseResponse()

    def undo(self, answer: wire.LeaseResponse) -> Command[Any] | None:
        results = [wire.Result(lease_token=task.lease_token, released={}) for task in answer.tasks]
        return Report(self.app, wire.ReportResultsRequest(results=results)) if results else None


def _check(request: wire.LeaseRequest) -> None:
    limits.check_name(request.worker_id, "worker_id")
    limits.check_text(request.session_id, "session_id")
    limits.check_count(len(request.handlers), limits.HANDLERS_PER_WORKER, "handlers")
    if not request.handlers and (request.max_tasks or not request.HasField("max_tasks")):
        raise InvalidRequest('handlers is empty: name at least one, as in [{"name": "greet"}]')
    if request.max_tasks < 0 or any(offer.max_tasks < 0 for offer in request.handlers):
        raise InvalidRequest("max_tasks must be at least 0")

    for offer in request.handlers:
        try:
            limits.check_name(offer.name, "name")
            limits.check_attempt_options(offer)
        except InvalidRequest as error:
            raise InvalidRequest(f"handler {limits.quoted(offer.name)}: {error}") from None
