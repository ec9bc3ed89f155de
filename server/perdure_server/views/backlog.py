"""How much is waiting, and for what."""

from collections import Counter
from typing import NamedTuple

import sqlalchemy as sa

from perdure._enums import StageStatus
from perdure_server.store import tables
from perdure_server.views.common import Look

_stage = tables.stages.c


class QueueView(NamedTuple):
    handler: str
    depth: int
    oldest_seconds: float
    # How many serve it.
    workers: int


class Backlog(NamedTuple):
    # The deepest first. A handler that is served is here even with nothing waiting.
    queues: list[QueueView]
    stalled: int
    approvals: int
    workers: int


def backlog(look: Look, _request: None) -> Backlog:
    ready = sa.select(_stage.handler, sa.func.count(), sa.func.min(_stage.ready_at)).where(
        _stage.app == look.app, _stage.gate >= "", _stage.ready_at.is_not(None)
    )
    serving = Counter(handler for worker in look.workers for handler in worker.handlers)
    queues = {handler: QueueView(handler, 0, 0, count) for handler, count in serving.items()}
    for handler, depth, since in look.connection.execute(ready.group_by(_stage.handler)):
        queues[handler] = QueueView(handler, depth, max(look.now - since, 0), serving[handler])

    needing = sa.select(_stage.status, sa.func.count()).where(
        _stage.app == look.app, sa.text(tables.NEEDS_A_PERSON)
    )
    counts = dict(look.connection.execute(needing.group_by(_stage.status)).all())
    return Backlog(
        sorted(queues.values(), key=lambda queue: (-queue.depth, queue.handler)),
        counts.get(StageStatus.STALLED, 0),
        counts.get(StageStatus.WAITING_FOR_APPROVAL, 0),
        len(look.workers),
    )
