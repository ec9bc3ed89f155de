"""Reads what the dashboard's pages of entities show, beyond what GetEntity and ListEntities return."""

from typing import NamedTuple

import sqlalchemy as sa

from perdure._shared.enums import RunStatus
from perdure._shared.errors import NotFound
from perdure.v1 import run_pb2
from perdure.v1.entity_service_pb2 import GetEntityRequest, GetEntityResponse
from perdure.v1.run_request_pb2 import EntityId
from perdure.v1.run_service_pb2 import ListRunsRequest
from perdure_server.core.model.admission import queue_of_key
from perdure_server.masking.masker import Masker
from perdure_server.store import tables
from perdure_server.store.queries import coordination
from perdure_server.views import entities
from perdure_server.views.reader import ViewReader
from perdure_server.views.runs import listing, run_views

_MOST_NAMES = 30
_QUEUED_SHOWN = 10
_RECENT_SHOWN = 20
_column = tables.entities.c


class EntityAddress(NamedTuple):
    """Names an entity by its name and key, or by the id of one of its calls. The second works if the key is masked."""

    name: str
    key: str
    call_id: str


class EntityPage(NamedTuple):
    name: str
    # The key, with secrets masked.
    key: str
    stored: GetEntityResponse
    # The call that has the key, and the first of those that wait behind it, in order.
    queue: list[run_pb2.RunSummary]
    queue_length: int
    # Those of the newest open calls that are delayed, and so are not in the queue yet.
    delayed: list[run_pb2.RunSummary]
    recent: list[run_pb2.RunSummary]


def first_names(reader: ViewReader, _request: None) -> list[str]:
    """Return the first names of entities. Each takes one look in the index, however many keys it has."""
    names: list[str] = []
    query = sa.select(_column.name).where(_column.app == reader.app).order_by(_column.name).limit(1)
    while len(names) < _MOST_NAMES:
        name = reader.connection.scalar(query.where(_column.name > (names[-1] if names else "")))
        if name is None:
            break
        names.append(name)
    return names


def read_state(reader: ViewReader, address: EntityAddress) -> GetEntityResponse:
    return entities.get_entity(reader, GetEntityRequest(entity=_entity_at(reader, address)))


def read_entity_page(reader: ViewReader, address: EntityAddress) -> EntityPage:
    entity = _entity_at(reader, address)
    stored = entities.get_entity(reader, GetEntityRequest(entity=entity))
    key = stored.summary.key or entity.key
    if address.call_id:
        key = Masker.of_run(reader.connection, address.call_id).text(key)

    queue, queue_length = _queue(reader, entity)
    queued = {run.id for run in queue}
    delayed = [
        run
        for run in _newest_calls(reader, entity, _QUEUED_SHOWN, have_ended=False)
        if run.id not in queued and not run.waiting_behind
    ]
    recent = _newest_calls(reader, entity, _RECENT_SHOWN, have_ended=True)
    return EntityPage(entity.name, key, stored, queue, queue_length, delayed[::-1], recent)


def _entity_at(reader: ViewReader, address: EntityAddress) -> EntityId:
    if not address.call_id:
        return EntityId(name=address.name, key=address.key)
    run = reader.run(address.call_id)
    if run.entity_call is None:
        raise NotFound(f"run {run.id} is not a call of an entity")
    return EntityId(name=run.name, key=run.key)


def _queue(reader: ViewReader, entity: EntityId) -> tuple[list[run_pb2.RunSummary], int]:
    key = (reader.app, queue_of_key(entity.name, entity.key))
    for queue in coordination.queues(reader.connection, [key]):
        waiting = coordination.waiting_after(reader.connection, key, 0, _QUEUED_SHOWN - 1)
        ids = [*filter(None, [queue.holder]), *(run_id for _, run_id in waiting)]
        runs = sorted(reader.runs(ids), key=lambda run: ids.index(run.id))
        # An ended run stays in its queue until its follow-up, which may be a moment later.
        shown = [run_views.summary(reader, run) for run in runs if not run.status.is_terminal]
        return shown, queue.held + queue.waiting - (len(runs) - len(shown))
    return [], 0


def _newest_calls(
    reader: ViewReader, entity: EntityId, count: int, *, have_ended: bool
) -> list[run_pb2.RunSummary]:
    statuses = [f"RUN_STATUS_{status}" for status in RunStatus if status.is_terminal == have_ended]
    request = ListRunsRequest(name=entity.name, key=entity.key, statuses=statuses, page_size=count)
    return list(listing.list_runs(reader, request).runs)
