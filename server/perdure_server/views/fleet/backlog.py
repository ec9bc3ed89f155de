"""Counts the stages that wait for a worker, by handler, and the stages that wait for a person."""

from collections import Counter
from typing import Any, NamedTuple

import sqlalchemy as sa

from perdure._shared.enums import StageStatus
from perdure_server.store import tables
from perdure_server.views.reader import ViewReader

MOST_UNSERVED = 1_000
# Of the handlers that no worker offers, only the `MOST_UNSERVED` with the deepest queues are listed. The other
# queues are summed under this name, which no real handler has.
_OTHER_HANDLERS = ""
_stage = tables.stages.c


def _queues_query() -> sa.Select[*tuple[Any, ...]]:
    # Group by limiter and handler first, which an index can do. Grouping by handler alone would sort every
    # READY stage in memory.
    by_limiter = (
        sa.select(_stage.handler, sa.func.count().label("depth"), sa.func.min(_stage.ready_at).label("since"))
        .where(_stage.app == sa.bindparam("app"), _stage.limiter >= "", _stage.ready_at.is_not(None))
        .group_by(_stage.limiter, _stage.handler)
        .subquery()
        .c
    )
    depth, is_served = (
        sa.func.sum(by_limiter.depth),
        by_limiter.handler.in_(sa.bindparam("served", expanding=True)),
    )
    rank = sa.func.row_number().over(partition_by=is_served, order_by=(depth.desc(), by_limiter.handler))
    listed_as = sa.case((is_served | (rank <= MOST_UNSERVED), by_limiter.handler), else_=_OTHER_HANDLERS)
    queues = (
        sa.select(
            listed_as.label("handler"), depth.label("depth"), sa.func.min(by_limiter.since).label("since")
        )
        .group_by(by_limiter.handler)
        .subquery()
        .c
    )
    return sa.select(queues.handler, sa.func.sum(queues.depth), sa.func.min(queues.since)).group_by(
        queues.handler
    )


_QUEUES = _queues_query()


class QueueView(NamedTuple):
    handler: str
    depth: int
    oldest_seconds: float
    # The number of workers that offer the handler.
    workers: int


class Backlog(NamedTuple):
    # The deepest queue comes first. A handler that a worker offers is listed even if its queue is empty.
    queues: list[QueueView]
    # The sum of the queues left out of `queues`. None unless over `MOST_UNSERVED` handlers have no worker.
    others: QueueView | None
    stalled: int
    approvals: int
    workers: int


def backlog(reader: ViewReader, _request: None) -> Backlog:
    serving = Counter(handler for worker in reader.workers for handler in worker.handlers)
    queues = {handler: QueueView(handler, 0, 0, count) for handler, count in serving.items()}
    for handler, depth, since in reader.connection.execute(
        _QUEUES, {"app": reader.app, "served": list(serving)}
    ):
        queues[handler] = QueueView(handler, int(depth), max(reader.now - since, 0), serving[handler])
    others = queues.pop(_OTHER_HANDLERS, None)

    needing_a_person = sa.select(_stage.status, sa.func.count()).where(
        _stage.app == reader.app, sa.text(tables.NEEDS_A_PERSON)
    )
    counts = dict(reader.connection.execute(needing_a_person.group_by(_stage.status)).all())
    return Backlog(
        sorted(queues.values(), key=lambda queue: (-queue.depth, queue.handler)),
        others,
        counts.get(StageStatus.STALLED, 0),
        counts.get(StageStatus.WAITING_FOR_APPROVAL, 0),
        len(reader.workers),
    )
