"""Serves ListWorkers and ListKeys. Both read their whole list, and page through it by index."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from perdure._shared import validation
from perdure.v1 import key_service_pb2 as key_wire
from perdure.v1 import run_service_pb2 as run_wire
from perdure_server.core import api_keys
from perdure_server.store.queries import keys as stored
from perdure_server.store.queries.live_workers import LiveWorker
from perdure_server.views.reader import ViewReader
from perdure_server.views.replies import Item, fitting, timestamp

Entry = TypeVar("Entry")


def list_workers(reader: ViewReader, request: run_wire.ListWorkersRequest) -> run_wire.ListWorkersResponse:
    workers = sorted(reader.workers, key=lambda worker: worker.worker_id)
    views, next_token = _page(workers, _worker_view, request.page_token)
    return run_wire.ListWorkersResponse(workers=views, next_page_token=next_token)


def list_keys(reader: ViewReader, request: key_wire.ListKeysRequest) -> key_wire.ListKeysResponse:
    views, next_token = _page(stored.load(reader.connection, reader.app), api_keys.view, request.page_token)
    return key_wire.ListKeysResponse(keys=views, next_page_token=next_token)


def _worker_view(worker: LiveWorker) -> run_wire.WorkerView:
    return run_wire.WorkerView(
        id=worker.worker_id,
        handlers=worker.handlers,
        last_seen_at=timestamp(worker.last_seen),
        sdk=worker.sdk,
    )


def _page(entries: Sequence[Entry], view: Callable[[Entry], Item], page_token: str) -> tuple[list[Item], str]:
    """Return the views that fit in one reply, and the token of the next page."""
    first = validation.page_number(page_token)
    views = list(fitting(map(view, entries[first:])))
    following = first + len(views)
    return views, str(following) if following < len(entries) else ""
