"""Counts the stages that wait for a worker, by route, and the stages that wait for a person."""

from collections import Counter
from typing import Any, NamedTuple

import sqlalchemy as sa

from perdure._shared.enums import StageStatus
from perdure_server.core.model.route import Route, parse
from perdure_server.store import tables
from perdure_server.views.reader import ViewReader

MOST_UNSERVED = 1_000
# Of the routes that no worker serves, only the `MOST_UNSERVED` with the deepest queues are listed. The other
# queues are summed under this name, which no real route has.
_OTHER_ROUTES = ""
_stage = tables.stages.c


def _queues_query() -> sa.Select[*tuple[Any, ...]]:
    # Group by limiter and route first, which an index can do. Grouping by route alone would sort every
    # READY stage in memory.
    by_limiter = (
        sa.select(_stage.route, sa.func.count().label("depth"), sa.func.min(_stage.ready_at).label("since"))
        .where(_stage.app == sa.bindparam("app"), _stage.limiter >= "", _stage.ready_at.is_not(None))
        .group_by(_stage.limiter, _stage.route)
        .subquery()
        .c
    )
    depth, is_served = (
        sa.func.sum(by_limiter.depth),
        by_limiter.route.in_(sa.bindparam("served", expanding=True)),
    )
    rank = sa.func.row_number().over(partition_by=is_served, order_by=(depth.desc(), by_limiter.route))
    listed_as = sa.case((is_served | (rank <= MOST_UNSERVED), by_limiter.route), else_=_OTHER_ROUTES)
    queues = (
        sa.select(
            listed_as.label("route"), depth.label("depth"), sa.func.min(by_limiter.since).label("since")
        )
        .group_by(by_limiter.route)
        .subquery()
        .c
    )
    return sa.select(queues.route, sa.func.sum(queues.depth), sa.func.min(queues.since)).group_by(
        queues.route
    )


_QUEUES = _queues_query()


class QueueView(NamedTuple):
    route: str
    depth: int
    oldest_seconds: float
    # The number of workers that serve the route.
    workers: int

    @property
    def parts(self) -> Route:
        return parse(self.route)

    @property
    def handler(self) -> str:
        return self.parts.handler


class Backlog(NamedTuple):
    # The deepest queue comes first. A handler that a worker offers is listed even if its queue is empty.
    queues: list[QueueView]
    # The sum of the queues left out of `queues`. None unless over `MOST_UNSERVED` handlers have no worker.
    others: QueueView | None
    stalled: int
    approvals: int
    workers: int


def backlog(reader: ViewReader, _request: None) -> Backlog:
    serving = Counter(
        handler
        for worker in reader.workers
        for handler in worker.handlers
        if handler not in worker.abilities.missing_queues
    )
    for route in filter(reader.serves, reader.special_routes):
        serving[route] = sum(each.serves(parse(route)) for each in reader.abilities)
    queues = {route: QueueView(route, 0, 0, count) for route, count in serving.items()}
    for route, depth, since in reader.connection.execute(
        _QUEUES, {"app": reader.app, "served": list(serving)}
    ):
        queues[route] = QueueView(route, int(depth), max(reader.now - since, 0), serving[route])
    others = queues.pop(_OTHER_ROUTES, None)

    needing_a_person = sa.select(_stage.status, sa.func.count()).where(
        _stage.app == reader.app, sa.text(tables.NEEDS_A_PERSON)
    )
    counts = dict(reader.connection.execute(needing_a_person.group_by(_stage.status)).all())
    return Backlog(
        sorted(queues.values(), key=lambda queue: (-queue.depth, queue.parts)),
        others,
        counts.get(StageStatus.STALLED, 0),
        counts.get(StageStatus.WAITING_FOR_APPROVAL, 0),
        len(reader.workers),
    )
