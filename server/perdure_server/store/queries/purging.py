"""Finds and deletes expired data. Each call handles a bounded number of rows, so that it delays no other work."""

import json
from collections.abc import Container
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure_server.core.waits.calls import answer_key
from perdure_server.store import bulk, tables
from perdure_server.store.queries import cleanups

_ROWS = 500
# Log lines are deleted in smaller batches, because each line can have 64 labels, which are rows too.
_LINES = 100
_TICKS_WITH_SCHEDULE = 10_000
_SIGNAL_IDS_KEPT = 100_000


def ended_before(connection: Connection, time: float, limit: int) -> list[str]:
    run = tables.runs.c
    return list(
        connection.scalars(sa.select(run.id).where(run.ended_at < time).order_by(run.ended_at).limit(limit))
    )


def damaged_run(connection: Connection, app: str, run_id: str, now: float) -> bool:
    """Delete a run without decrypting its row, if it has ended and holds no key. Return whether it was deleted."""
    run, label = tables.runs.c, tables.labels.c
    is_done = (run.id == run_id, run.app == app, run.ended_at.is_not(None), run.follow_up_at.is_(None))
    if (status := connection.scalar(sa.select(run.status).where(*is_done))) is None:
        return False
    connection.execute(
        sa.delete(tables.labels).where(label.app == app, label.kind == status, label.owner_id == run_id)
    )
    bulk.write(connection, bulk.delete(tables.runs, [(run_id,)]), cleanups.of_deleted_runs([run_id], now))
    return True


def receipts(connection: Connection, before: float) -> int:
    return _delete_some(connection, tables.receipts, tables.receipts.c.created_at < before)


def expired_workers(connection: Connection, before: float) -> int:
    return _delete_some(connection, tables.rosters, tables.rosters.c.expires_at < before)


def offered_handlers(connection: Connection, before: float) -> int:
    return _delete_some(connection, tables.offered_handlers, tables.offered_handlers.c.offered_at < before)


def expired_sessions(connection: Connection, before: float) -> int:
    return _delete_some(connection, tables.sessions, tables.sessions.c.expires_at < before)


def spent_signals(connection: Connection, before: float, now: float) -> int:
    """Delete old consumed signals, whose rows were kept only to recognise a repeated signal id.

    A run keeps the ids of its latest `_SIGNAL_IDS_KEPT` signals however old they are. The row of such a signal gets a
    new `spent_at`, so that the next purges skip it. Return the number of rows that were deleted or updated.
    """
    signal, later = tables.signals.c, tables.signals.alias().c
    is_among_latest = ~sa.exists().where(
        later.run_id == signal.run_id, later.number >= signal.number + _SIGNAL_IDS_KEPT
    )
    query = sa.select(is_among_latest, signal.run_id, signal.number, signal.call).where(
        signal.spent_at < before, signal.id.is_not(None)
    )
    old = connection.execute(query.limit(_ROWS).with_for_update(skip_locked=True, of=tables.signals)).all()

    if kept := [{"run": row.run_id, "signal": row.number} for row in old if row[0]]:
        this_one = (signal.run_id == sa.bindparam("run"), signal.number == sa.bindparam("signal"))
        connection.execute(sa.update(tables.signals).where(*this_one).values(spent_at=now), kept)
    forgotten = [(row.run_id, row.number) for row in old if not row[0]]
    answers = [answer_key(row.run_id, row.number) for row in old if row.call and not row[0]]
    bulk.write(
        connection,
        bulk.delete(tables.signals, forgotten),
        bulk.delete(tables.payloads, answers),
    )
    return len(old)


def expired_entities(connection: Connection, now: float, spared: Container[tuple[str, ...]]) -> int:
    """Delete the rows of expired entities, other than the `spared` ones, and have the cleanup delete their state."""
    entity = tables.entities.c
    query = sa.select(entity.app, entity.name, entity.key, entity.state_id).where(entity.expires_at <= now)
    found = connection.execute(query.limit(_ROWS).with_for_update(skip_locked=True))
    expired = {row[:3]: row.state_id for row in found if row[:3] not in spared}
    bulk.write(
        connection,
        bulk.delete(tables.entities, list(expired)),
        cleanups.of_deleted_runs(expired.values(), now),
    )
    return len(expired)


def ticks_of_schedule(connection: Connection, app: str, name: str) -> bool:
    """Return True if few enough past ticks remain to be deleted with their schedule. Otherwise delete some of them."""
    past = (tables.ticks.c.app == app, tables.ticks.c.schedule == name, sa.text("outcome != 'QUEUED'"))
    if (
        connection.scalar(sa.select(tables.ticks.c.app).where(*past).offset(_TICKS_WITH_SCHEDULE).limit(1))
        is None
    ):
        return True
    _delete_some(connection, tables.ticks, *past)
    return False


def ticks(connection: Connection, before: float) -> int:
    """Delete old ticks. A tick is kept while its run exists, so that a backfill does not start that run again."""
    tick = tables.ticks.c
    has_run = sa.exists().where(tables.runs.c.id == tick.run_id)
    return _delete_some(
        connection, tables.ticks, tick.recorded_at < before, sa.text("outcome != 'QUEUED'"), ~has_run
    )


def lines_outside_runs(connection: Connection, before_id: str) -> int:
    log = tables.logs.c
    query = sa.select(log.app, log.id, log.labels).where(
        log.run_id == "", log.position == 0, log.id < before_id
    )
    lines = connection.execute(query.limit(_LINES).with_for_update(skip_locked=True)).all()

    labels = [
        (app, "log", *label, line_id) for app, line_id, text in lines for label in json.loads(text).items()
    ]
    keys = [(app, "", line_id) for app, line_id, _ in lines]
    bulk.write(connection, bulk.delete(tables.logs, keys), bulk.delete(tables.labels, labels))
    return len(lines)


def _delete_some(connection: Connection, table: sa.Table, *conditions: Any) -> int:
    query = sa.select(*table.primary_key).where(*conditions).limit(_ROWS).with_for_update(skip_locked=True)
    keys = [tuple(row) for row in connection.execute(query)]
    bulk.write(connection, bulk.delete(table, keys))
    return len(keys)
