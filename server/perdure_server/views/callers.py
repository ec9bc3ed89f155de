"""Views of who may call, and who is calling for work."""

from perdure import _limits as limits
from perdure.v1 import key_service_pb2 as key_wire
from perdure.v1 import run_service_pb2 as run_wire
from perdure_server.core import keys
from perdure_server.store import keys as stored
from perdure_server.views.common import Look, fitting, timestamp


def list_workers(look: Look, request: run_wire.ListWorkersRequest) -> run_wire.ListWorkersResponse:
    workers = sorted(look.workers, key=lambda worker: worker.worker_id)
    first = limits.page_number(request.page_token)
    views = (
        run_wire.WorkerView(id=each.worker_id, handlers=each.handlers, last_seen_at=timestamp(each.last_seen))
        for each in workers[first:]
    )

    response = run_wire.ListWorkersResponse(workers=fitting(views))
    if (following := first + len(response.workers)) < len(workers):
        response.next_page_token = str(following)
    return response


def list_keys(look: Look, request: key_wire.ListKeysRequest) -> key_wire.ListKeysResponse:
    found, first = stored.load(look.connection, look.app), limits.page_number(request.page_token)
    response = key_wire.ListKeysResponse(keys=fitting(map(keys.view, found[first:])))
    if (following := first + len(response.keys)) < len(found):
        response.next_page_token = str(following)
    return response
