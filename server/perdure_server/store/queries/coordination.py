"""Reads admission queues, watches and entities, and finds the runs that need a follow-up."""

from collections.abc import Collection, Sequence

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure_server.core.changes import Watch
from perdure_server.core.model.admission import AdmissionQueue, QueueKey, queue_of_limiter
from perdure_server.core.model.entity import Entity, EntityKey
from perdure_server.core.policies.rules import limiters_of
from perdure_server.store import bulk, tables

_run, _queue, _watch = tables.runs.c, tables.admission_queues.c, tables.watches.c

_FOLLOW_UPS = (
    sa.select(_run.follow_up_at, _run.id)
    .where(_run.follow_up_at.is_not(None))
    .order_by(_run.follow_up_at)
    .limit(sa.bindparam("limit"))
)
_DUE_QUEUES = sa.select(_queue.app, _queue.name).where(sa.text("is_due")).limit(sa.bindparam("limit"))
_WAITING_AFTER = (
    sa.select(_run.ticket, _run.id)
    .where(
        _run.app == sa.bindparam("app"),
        _run.queue == sa.bindparam("queue"),
        _run.ticket > sa.bindparam("after"),
    )
    .order_by(_run.ticket)
    .limit(sa.bindparam("limit"))
)


def follow_ups(connection: Connection, limit: int, excluded: Sequence[str] = ()) -> list[tuple[float, str]]:
    """Return the earliest follow-ups, each as its time and its run's id."""
    query = _FOLLOW_UPS.where(_run.id.not_in(excluded)) if excluded else _FOLLOW_UPS
    return [(due_at, run_id) for due_at, run_id in connection.execute(query, {"limit": limit})]


def queues(connection: Connection, keys: Collection[QueueKey], lock: str = "") -> list[AdmissionQueue]:
    """Return the queues that have rows. Locks are taken in order, so that servers can't deadlock."""
    return [
        AdmissionQueue(*row) for row in bulk.select(connection, tables.admission_queues, sorted(keys), lock)
    ]


def due_queues(connection: Connection, limit: int) -> list[QueueKey]:
    return [(app, name) for app, name in connection.execute(_DUE_QUEUES, {"limit": limit})]


def is_queue_of_policy(app: str, policy_name: str) -> sa.ColumnElement[bool]:
    first, end = map(queue_of_limiter, limiters_of(policy_name))
    return sa.and_(_queue.app == app, _queue.name >= first, _queue.name < end)


def first_waiting(connection: Connection, keys: Sequence[QueueKey]) -> dict[QueueKey, tuple[int, str]]:
    """Return the ticket and the id of the first run that waits in each of these queues, if any does."""
    found = bulk.first_rows(
        connection, tables.runs, ("app", "queue"), keys, ("ticket", "id"), "ORDER BY ticket"
    )
    return {(app, name): (ticket, run_id) for app, name, ticket, run_id in found}


def waiting_after(connection: Connection, key: QueueKey, ticket: int, limit: int) -> list[tuple[int, str]]:
    """Return the tickets and the ids of the runs that wait in the queue behind this ticket, in order."""
    found = connection.execute(
        _WAITING_AFTER, {"app": key[0], "queue": key[1], "after": ticket, "limit": limit}
    )
    return [(each, run_id) for each, run_id in found]


def watches(
    connection: Connection, target_id: str, numbers: Collection[int] | None, limit: int
) -> list[Watch]:
    """Return the watches of these calls of a run or, if `numbers` is None, the first `limit` of all its watches."""
    if numbers is not None:
        return [
            Watch(*row)
            for row in bulk.select(connection, tables.watches, [(target_id, each) for each in numbers])
        ]
    query = sa.select(tables.watches).where(_watch.target_id == target_id).limit(limit)
    return [Watch(*row) for row in connection.execute(query)]


def entities(connection: Connection, keys: Collection[EntityKey], lock: str = "") -> dict[EntityKey, Entity]:
    return {
        (row[0], row[1], row[2]): Entity(*row)
        for row in bulk.select(connection, tables.entities, sorted(keys), lock)
    }
