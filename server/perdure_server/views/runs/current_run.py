"""Serves GetCurrentRun: finds the open run of a key that is under way or is next."""

from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from perdure._shared import validation
from perdure._shared.enums import RunStatus
from perdure.v1 import run_service_pb2 as wire
from perdure_server.core.coordination import starts
from perdure_server.core.model.admission import AdmissionQueue, queue_of_delayed, queue_of_key
from perdure_server.core.model.run import Run
from perdure_server.store.queries import coordination
from perdure_server.views.reader import ViewReader

_WAITING_CHECKED = 20


def get_current_run(reader: ViewReader, request: wire.GetCurrentRunRequest) -> wire.GetCurrentRunResponse:
    validation.check_name(request.name, "name")
    validation.check_name(request.key, "key")
    name = queue_of_key(request.name, request.key)
    found = [
        each
        for queue_name in (name, queue_of_delayed(name))
        for queue in coordination.queues(reader.connection, [(reader.app, queue_name)])
        for each in _first_runs(reader, queue)
        # An ended run stays in its queue until its follow-up, which may be a moment later.
        if not each.run.status.is_terminal
    ]
    current = min(found, key=attrgetter("is_leaving"), default=None)
    return wire.GetCurrentRunResponse(run_id=current and current.run.id)


class _Candidate(NamedTuple):
    run: Run
    is_leaving: bool


def _first_runs(reader: ViewReader, queue: AdmissionQueue) -> Iterator[_Candidate]:
    """Yield the run that has the queue's slot and, unless that run will keep it, the first runs that wait."""
    holder = next(iter(reader.runs([queue.holder or ""])), None)
    if holder and holder.status.is_terminal and holder.admission and holder.admission.successor:
        holder = next(iter(reader.runs([holder.admission.successor])), None)
    if holder is not None:
        yield _Candidate(holder, is_leaving := starts.is_being_cancelled(holder, queue))
        if not (is_leaving or holder.status.is_terminal):
            return

    key = (queue.app, queue.name)
    following = coordination.waiting_after(reader.connection, key, queue.replaced_to, _WAITING_CHECKED)
    for run in sorted(reader.runs(each for _, each in following), key=lambda run: run.ticket or 0):
        yield _Candidate(run, run.status is RunStatus.CANCELLING)
