"""Serves GetEntity and ListEntities."""

import json

import sqlalchemy as sa

from perdure._shared import run_requests, validation
from perdure._shared.errors import InvalidRequest
from perdure.v1 import entity_service_pb2 as wire
from perdure_server.core import hints
from perdure_server.core.coordination import entity_state
from perdure_server.core.model.admission import AdmissionQueue
from perdure_server.core.model.entity import Entity, EntityCall
from perdure_server.core.model.run import Run
from perdure_server.masking.masker import Masker
from perdure_server.store import bulk, tables
from perdure_server.store.queries import coordination, payload_reads
from perdure_server.views.reader import ViewReader
from perdure_server.views.replies import fitting, page_size, timestamp

_DEFAULT_PAGE, _LARGEST_PAGE = 100, 1_000
_LAST_CHARACTER = chr(0x10FFFF)

_column = tables.entities.c


def get_entity(reader: ViewReader, request: wire.GetEntityRequest) -> wire.GetEntityResponse:
    run_requests.check_entity(request.entity)
    key = (reader.app, request.entity.name, request.entity.key)
    entity = coordination.entities(reader.connection, [key]).get(key)
    if entity is None:
        return wire.GetEntityResponse()
    # This makes the view wait while a large operation is storing the end of the entity's last call.
    reader.runs([entity.last_call])
    if not entity.has_state(reader.now):
        return wire.GetEntityResponse()

    text = payload_reads.payloads(reader.connection, [entity.state_key])[entity.state_key]
    if request.unmasked:
        return wire.GetEntityResponse(summary=_summary(entity), state_json=text, state_hints=hints.of(text))
    masker = Masker.of_run(reader.connection, entity.state_id)
    return wire.GetEntityResponse(summary=_summary(entity, masker), state_json=masker.json(text))


def list_entities(reader: ViewReader, request: wire.ListEntitiesRequest) -> wire.ListEntitiesResponse:
    """Return the entities among the next rows. Rows with no state are left out, so a page can be short."""
    size = page_size(request.page_size, default=_DEFAULT_PAGE, largest=_LARGEST_PAGE)
    query = sa.select(tables.entities).where(_column.app == reader.app, *_conditions(reader, request))
    rows = [
        Entity(*row)
        for row in reader.connection.execute(query.order_by(_column.name, _column.key).limit(size + 1))
    ]
    found = [each for each in rows[:size] if each.has_state(reader.now)]

    keys = [(each.state_id,) for each in found]
    with_secrets = {
        row[0] for row in bulk.first_rows(reader.connection, tables.masks, ("run_id",), keys, ("digest",))
    }
    response = wire.ListEntitiesResponse(
        entities=fitting(
            _summary(
                each,
                Masker.of_run(reader.connection, each.state_id) if each.state_id in with_secrets else None,
            )
            for each in found
        )
    )
    if len(response.entities) < len(found):
        response.next_page_token = _token_at(reader, found[len(response.entities)])
    elif len(rows) > size:
        response.next_page_token = _token_at(reader, rows[size])
    return response


def check_rerun(reader: ViewReader, run: Run, call: EntityCall) -> None:
    """Raise `Conflict` if the ended call can't be rerun."""
    key, queue_key = entity_state.key_of(run), (run.app, run.key_queue or "")
    queue = next(iter(coordination.queues(reader.connection, [queue_key])), None)
    if queue is None or queue.holder == run.id:
        queue = AdmissionQueue(*queue_key, waiting=queue.waiting if queue else 0)
    entity_state.check_rerun(
        run, call, coordination.entities(reader.connection, [key]).get(key), queue, reader.now
    )


def _conditions(reader: ViewReader, request: wire.ListEntitiesRequest) -> list[sa.ColumnElement[bool]]:
    validation.check_text(request.name, "name")
    validation.check_text(request.key_prefix, "key_prefix")
    if request.key_prefix and not request.name:
        raise InvalidRequest("key_prefix needs name")

    conditions = [_column.name == request.name] if request.name else []
    if prefix := request.key_prefix:
        conditions += [_column.key >= prefix, _column.key <= prefix + _LAST_CHARACTER * 2]
    if request.page_token:
        name, key = _place_of(reader, request.page_token)
        conditions.append(
            _column.key >= key if request.name else sa.tuple_(_column.name, _column.key) >= (name, key)
        )
    return conditions


def _token_at(reader: ViewReader, entity: Entity) -> str:
    """Return the token of the page that begins with this entity.

    The token has the entity's key, so that it stays valid if the entity is deleted. If the key contains a secret,
    the token is the entity's `state_id` instead.
    """
    if Masker.of_run(reader.connection, entity.state_id).text(entity.key) != entity.key:
        return entity.state_id
    return json.dumps([entity.name, entity.key])


def _place_of(reader: ViewReader, page_token: str) -> tuple[str, str]:
    if page_token.isascii() and page_token.isalnum():
        query = sa.select(_column.name, _column.key).where(
            _column.app == reader.app, _column.state_id == page_token
        )
        for name, key in reader.connection.execute(query):
            return name, key
    try:
        name, key = json.loads(page_token)
        validation.check_text(name, "page_token")
        validation.check_text(key, "page_token")
    except (ValueError, TypeError, RecursionError):
        raise InvalidRequest(validation.BAD_PAGE_TOKEN) from None
    return name, key


def _summary(entity: Entity, masker: Masker | None = None) -> wire.EntitySummary:
    return wire.EntitySummary(
        name=entity.name,
        key=masker.text(entity.key) if masker else entity.key,
        updated_at=timestamp(entity.updated_at),
        expires_at=timestamp(entity.expires_at),
        state_bytes=entity.state_size,
    )
