"""Records what refers to each blob, so that a blob is deleted with the last thing that does.

A reference has the key of the payload in which the blob was seen, so its owner is a run or an entity's state. The other
references have no position: those of a run's context and chunks, a schedule's, and holds. A hold keeps a blob from its
upload until a payload refers to it, and is the only reference that is made with an expiry.

Nothing deletes a reference directly. It is made to expire instead, and `collect` then looks whether it was the last.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure._shared import blob_format
from perdure_server.core.changes import Changes
from perdure_server.core.coordination import definitions
from perdure_server.core.payloads import Payload, PayloadKey
from perdure_server.store import bulk, tables
from perdure_server.store.queries import blobs, operations, writes

_NO_POSITION = -1
# The kinds of the references that have no position.
_HOLD, _OF_RUN, _OF_SCHEDULE = 0, 1, 2
_ROWS_AT_ONCE = 200
_column = tables.blob_references.c
_ANYTHING_DUE = sa.select(
    sa.exists().where(_column.expires_at <= sa.bindparam("now"))
    | sa.exists().where(tables.blobs.c.expires_at <= sa.bindparam("now"))
)


class _Reference(NamedTuple):
    """A row, without its expiry."""

    payload: PayloadKey
    app: str
    digest: str


def of_changes(connection: Connection, changes: Changes) -> bulk.Write:
    """Return the write that adds the references in a transaction's payloads, and ends those in the replaced ones."""
    written = _references(changes, chain(changes.payloads.items(), _texts_of_runs(changes)))
    # Only an entity and a workflow that continues as new go on for ever. Any other run keeps its references.
    if not (changes.dropped_stages or changes.entities):
        return _write(dict.fromkeys(written))

    trimmed = {run_id for run_id, _ in changes.dropped_stages}
    dropped = set(writes.dropped_payloads(changes)) if trimmed else set()
    gone = dropped | {
        (owner_id, position, kind)
        for owner_id, position, kind in changes.payloads
        if owner_id in trimmed or (kind == Payload.STATE and owner_id not in changes.runs)
    }
    rows = bulk.select(connection, tables.blob_references, list({key[:2] for key in gone}))
    stored = (
        _Reference((owner_id, position, kind), app, digest)
        for owner_id, position, kind, app, digest, _ in rows
    )
    ended: dict[_Reference, float | None] = {each: 0 for each in stored if each.payload in gone}
    return _write(ended | {each: None for each in written if each.payload not in dropped})


def of_copies(changes: Changes, payloads: Mapping[PayloadKey, str]) -> bulk.Write:
    return _write(dict.fromkeys(_references(changes, payloads.items())))


def of_schedule(connection: Connection, app: str, name: str, pipeline: bytes) -> bulk.Write:
    """Return the write that makes a schedule refer to the blobs of this serialized pipeline, and to no others."""
    owner = (f"schedule {name}", _NO_POSITION, _OF_SCHEDULE, app)
    former = {row[4]: 0 for row in bulk.select(connection, tables.blob_references, [owner])}
    expiries = former | dict.fromkeys(blob_format.digests_in_request(pipeline))
    return bulk.upsert(tables.blob_references, [(*owner, *each) for each in sorted(expiries.items())])


def hold(connection: Connection, app: str, holder: str, digest: str, until: float) -> None:
    bulk.write(
        connection, bulk.upsert(tables.blob_references, [(holder, _NO_POSITION, _HOLD, app, digest, until)])
    )


def release(connection: Connection, app: str, holder: str) -> None:
    holds = sa.update(tables.blob_references).filter_by(
        owner_id=holder, position=_NO_POSITION, kind=_HOLD, app=app
    )
    connection.execute(holds.values(expires_at=0))


def is_anything_due(connection: Connection, now: float) -> bool:
    """Return whether a reference or an upload has expired, or a blob is waiting to be deleted."""
    return bool(connection.scalar(_ANYTHING_DUE, {"now": now}))


def collect(connection: Connection, now: float) -> int:
    """Delete some expired references, and mark for deletion the blobs that have no other. Return how many expired."""
    query = (
        sa.select(*tables.blob_references.primary_key).where(_column.expires_at <= now).limit(_ROWS_AT_ONCE)
    )
    expired = [tuple(row) for row in connection.execute(query.with_for_update(skip_locked=True))]

    # Whoever adds the first reference to a blob locks its row, so the rows are locked before references are sought.
    locked = blobs.lock(connection, {(app, digest) for *_, app, digest in expired})
    if operations.committed(connection):
        # The operation's pieces may still add references.
        return 0

    bulk.write(connection, bulk.delete(tables.blob_references, expired))
    keys = list({(app, digest) for _, app, digest, _ in locked})
    found = bulk.first_rows(connection, tables.blob_references, ("app", "digest"), keys, ("owner_id",))
    referred = {row[:2] for row in found}
    blobs.mark_for_deletion(connection, [row[0] for row in locked if row[1:3] not in referred])
    return len(expired)


def _texts_of_runs(changes: Changes) -> Iterator[tuple[PayloadKey, str]]:
    for run_id, key in changes.context_keys:
        context = changes.runs[run_id].context
        yield (run_id, _NO_POSITION, _OF_RUN), context.values.get(key) or context.secrets.get(key) or ""
    for chunk in chain.from_iterable(changes.chunks.values()):
        yield (chunk.run_id, _NO_POSITION, _OF_RUN), chunk.json


def _references(changes: Changes, texts: Iterable[tuple[PayloadKey, str]]) -> Iterator[_Reference]:
    for key, text in texts:
        if key[2] == Payload.DEFINITION:
            digests = blob_format.digests_in_request(definitions.serialized(text))
        elif blob_format.KEY in text:
            digests = blob_format.digests_in_text(text)
        else:
            continue
        if digests and (app := _app_of(changes, key[0])):
            yield from (_Reference(key, app, digest) for digest in sorted(digests))


def _write(expiries: Mapping[_Reference, float | None]) -> bulk.Write:
    rows = [(*each.payload, each.app, each.digest, expires_at) for each, expires_at in expiries.items()]
    return bulk.upsert(tables.blob_references, rows)


def _app_of(changes: Changes, owner_id: str) -> str | None:
    """Return the application of a run or a state. There is none for a state that was written and deleted at once."""
    if run := changes.runs.get(owner_id):
        return run.app
    return next((each.app for each in changes.entities.values() if each.state_id == owner_id), None)
