"""Finds the stages that need work: those that are queued for a worker, and those that have a timer."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure_server.core.policies.limiter import HAS_CAPACITY
from perdure_server.store import bulk, tables

_stage = tables.stages.c
_NOT_EXCLUDED = _stage.run_id.not_in(sa.bindparam("excluded", expanding=True))
_QUEUED = (
    sa.select(_stage.priority, _stage.queued_at, _stage.run_id, _stage.position)
    .where(_stage.app == sa.bindparam("app"), _stage.route == sa.bindparam("route"))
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
_NEXT_SPECIAL_ROUTE = (
    sa.select(_stage.app, _stage.route)
    .where(sa.text(tables.HAS_SPECIAL_ROUTE))
    .where(sa.tuple_(_stage.app, _stage.route) > sa.tuple_(sa.bindparam("app"), sa.bindparam("route")))
    .order_by(_stage.app, _stage.route)
    .limit(1)
)
_HAS_WORK = sa.select(
    sa.exists().where(
        _stage.due_at.is_not(None),
        _stage.status.in_(["RUNNING", "CANCELLED"]),
    )
    | sa.exists().where(
        _stage.queued_at.is_not(None),
        _stage.route.in_(sa.bindparam("routes", expanding=True)),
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
    connection: Connection, app: str, route: str, limiter: str, limit: int, excluded: list[str]
) -> list[QueuedStage]:
    """Return the first stages of a route's queue or, if `limiter` is not empty, of those held at that limiter."""
    query = _QUEUED.where(_NOT_EXCLUDED) if excluded else _QUEUED
    found = connection.execute(
        query, {"app": app, "route": route, "limiter": limiter, "limit": limit, "excluded": excluded}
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
        connection, tables.stages, ("app", "route"), queues, ("priority", "queued_at"), rest
    )
    return {(app, route): (-priority, queued_at) for app, route, priority, queued_at in found}


def timers(connection: Connection, limit: int, excluded: list[str]) -> list[tuple[float, str, int]]:
    """Return the earliest timers, each as its time, its run's id and its stage's position."""
    query = _TIMERS.where(_NOT_EXCLUDED) if excluded else _TIMERS
    found = connection.execute(query, {"limit": limit, "excluded": excluded})
    return [(due_at, run_id, position) for due_at, run_id, position in found.all()]


def has_work_for(connection: Connection, routes: list[str]) -> bool:
    """Whether any attempt is running, or any stage on one of these routes could be leased."""
    return bool(connection.scalar(_HAS_WORK, {"routes": routes}))


def special_routes(connection: Connection, app: str | None = None) -> Iterator[tuple[str, str]]:
    """Yield the application and the text of each route that is not plain and has a waiting stage.

    There is one lookup for each route, however many stages wait there.
    """
    last = (app or "", "")
    while row := connection.execute(_NEXT_SPECIAL_ROUTE, {"app": last[0], "route": last[1]}).first():
        if app not in (None, row.app):
            return
        yield (last := (row.app, row.route))


def on_special_route(connection: Connection, app: str, route: str, limit: int) -> list[tuple[str, int]]:
    """Return some of the stages that wait on the route, each as its run's id and its position."""
    query = sa.select(_stage.run_id, _stage.position).where(
        sa.text(tables.HAS_SPECIAL_ROUTE), _stage.app == app, _stage.route == route
    )
    return [(run_id, position) for run_id, position in connection.execute(query.limit(limit))]
