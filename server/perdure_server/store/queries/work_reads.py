"""Finds the stages that need work: those that are queued for a worker, and those that have a timer."""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure_server.core.policies.limiter import HAS_CAPACITY
from perdure_server.store import bulk, tables

_stage = tables.stages.c
_NOT_EXCLUDED = _stage.run_id.not_in(sa.bindparam("excluded", expanding=True))
_QUEUED = (
    sa.select(_stage.priority, _stage.queued_at, _stage.run_id, _stage.position)
    .where(_stage.app == sa.bindparam("app"), _stage.handler == sa.bindparam("handler"))
    .where(_stage.limiter == sa.bindparam("limiter"), _stage.queued_at.is_not(None))
    .order_by(_stage.priority.desc(), _stage.queued_at, _stage.run_id, _stage.position)
    .limit(sa.bindparam("limit"))
)
_TIMERS = (
    sa.select(_stage.due_at, _stage.run_id, _stage.position)
    .where(_stage.due_at.is_not(None))
    .order_by(_stage.due_at)
    .limit(sa.bindparam("limit"))
)
_HAS_WORK = sa.select(
    sa.exists().where(
        _stage.due_at.is_not(None),
        _stage.status.in_(["RUNNING", "CANCELLED"]),
    )
    | sa.exists().where(
        _stage.queued_at.is_not(None),
        _stage.handler.in_(sa.bindparam("handlers", expanding=True)),
        (_stage.limiter == "")
        | _stage.limiter.in_(
            sa.select(tables.limiters.c.name).where(tables.limiters.c.due_at == HAS_CAPACITY)
        ),
    )
)


class QueuedStage(NamedTuple):
    """A stage that is waiting for a worker. Instances sort in the order in which the stages should be leased."""

    negated_priority: int
    queued_at: float
    run_id: str
    position: int
    limiter: str


def queued(
    connection: Connection, app: str, handler: str, limiter: str, limit: int, excluded: list[str]
) -> list[QueuedStage]:
    """Return the first stages of a handler's queue or, if `limiter` is not empty, of those held at that limiter."""
    query = _QUEUED.where(_NOT_EXCLUDED) if excluded else _QUEUED
    found = connection.execute(
        query, {"app": app, "handler": handler, "limiter": limiter, "limit": limit, "excluded": excluded}
    )
    return [
        QueuedStage(-priority, at, run_id, position, limiter)
        for priority, at, run_id, position in found.all()
    ]


def queue_heads(
    connection: Connection, queues: Sequence[tuple[str, str]]
) -> dict[tuple[str, str], tuple[int, float]]:
    """Return the negated priority and the queueing time of each queue's first stage. Empty queues are left out."""
    rest = "AND limiter = '' AND queued_at IS NOT NULL ORDER BY priority DESC, queued_at"
    found = bulk.first_rows(
        connection, tables.stages, ("app", "handler"), queues, ("priority", "queued_at"), rest
    )
    return {(app, handler): (-priority, queued_at) for app, handler, priority, queued_at in found}


def timers(connection: Connection, limit: int, excluded: list[str]) -> list[tuple[float, str, int]]:
    """Return the earliest timers, each as its time, its run's id and its stage's position."""
    query = _TIMERS.where(_NOT_EXCLUDED) if excluded else _TIMERS
    found = connection.execute(query, {"limit": limit, "excluded": excluded})
    return [(due_at, run_id, position) for due_at, run_id, position in found.all()]


def has_work_for(connection: Connection, handlers: list[str]) -> bool:
    """Whether any attempt is running, or any stage could be leased by one of these handlers."""
    return bool(connection.scalar(_HAS_WORK, {"handlers": handlers}))
