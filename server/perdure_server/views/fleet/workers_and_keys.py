"""Serves ListWorkers and ListKeys. Both read their whole list, and page through it by index."""

from collections.abc import Sequence
from functools import partial
from itertools import combinations, islice

from perdure._shared.queues import OWN_PREFIX
from perdure.v1 import key_service_pb2 as key_wire
from perdure.v1 import run_service_pb2 as run_wire
from perdure_server.core import api_keys
from perdure_server.store.queries import keys as stored
from perdure_server.store.queries import offered_handlers
from perdure_server.store.queries.live_workers import LiveWorker
from perdure_server.views.reader import ViewReader
from perdure_server.views.replies import page_by_index, timestamp

_MOST_BUILDS = 30


def list_workers(reader: ViewReader, request: run_wire.ListWorkersRequest) -> run_wire.ListWorkersResponse:
    workers = sorted(reader.workers, key=lambda worker: worker.worker_id)
    views, next_token = page_by_index(workers, partial(_worker_view, _clashes(workers)), request.page_token)
    return run_wire.ListWorkersResponse(workers=views, next_page_token=next_token)


def list_keys(reader: ViewReader, request: key_wire.ListKeysRequest) -> key_wire.ListKeysResponse:
    views, next_token = page_by_index(
        stored.load(reader.connection, reader.app), api_keys.view, request.page_token
    )
    return key_wire.ListKeysResponse(keys=views, next_page_token=next_token)


def _worker_view(clashes: set[str], worker: LiveWorker) -> run_wire.WorkerView:
    return run_wire.WorkerView(
        id=worker.worker_id,
        handlers=worker.handlers,
        last_seen_at=timestamp(worker.last_seen),
        sdk=worker.sdk,
        queues=[each for each in worker.abilities.queues if not each.startswith(OWN_PREFIX)],
        clashes={name: function for name, function in worker.functions.items() if name in clashes},
    )


def _clashes(workers: Sequence[LiveWorker]) -> set[str]:
    """Return the handlers' names that two services use for different functions.

    Two releases of one service differ in their code too. They are told by having the same functions' names, and by one
    having all the handlers of the other.
    """
    builds = {frozenset(each.abilities.origins.items()): each for each in workers if each.functions}
    found = set()
    for one, other in combinations(islice(builds.values(), _MOST_BUILDS), 2):
        mine, theirs = one.abilities.origins, other.abilities.origins
        is_one_service = mine.keys() <= theirs.keys() or theirs.keys() <= mine.keys()
        for name in one.functions.keys() & other.functions.keys():
            is_new_release = is_one_service and one.functions[name] == other.functions[name]
            if mine[name] != theirs[name] and not is_new_release:
                found.add(name)
    return found


def lately_offered(reader: ViewReader, _request: None) -> dict[str, float]:
    """Return when a worker of any server last offered each handler."""
    return offered_handlers.latest(reader.connection, reader.app, reader.now)
