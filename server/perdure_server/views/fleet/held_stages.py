"""Lists the stages that policies are holding back, for the dashboard's page of policies."""

from contextlib import suppress
from typing import NamedTuple

import sqlalchemy as sa

from perdure_server.store import bulk, row_format, tables
from perdure_server.store.errors import Damaged
from perdure_server.store.queries import policies as stored
from perdure_server.views.fleet.policies import held_by
from perdure_server.views.reader import ViewReader
from perdure_server.views.waiting.waiting_on import WaitExplainer

_MOST_PER_POLICY = 5
_stage = tables.stages.c


class HeldQueue(NamedTuple):
    """The READY stages of one route that wait at one limiter, which is the live state of a policy's limits."""

    handler: str
    depth: int
    since: float
    # These three describe the stage that has waited longest. `reason` is its `waiting_on`.
    run_id: str
    position: int
    reason: str


def held_queues(reader: ViewReader, _request: None) -> dict[str, list[HeldQueue]]:
    """Return each policy's deepest queues, by the policy's name. A policy that holds nothing is left out."""
    names = [name for _, name, _ in stored.load(reader.connection, reader.app)]
    return {name: queues for name in names if (queues := _queues_of(reader, name))}


def _queues_of(reader: ViewReader, policy_name: str) -> list[HeldQueue]:
    query = sa.select(_stage.limiter, _stage.route, sa.func.count(), sa.func.min(_stage.ready_at))
    query = query.where(held_by(reader, policy_name)).group_by(_stage.limiter, _stage.route)
    deepest = reader.connection.execute(query.order_by(sa.func.count().desc()).limit(_MOST_PER_POLICY)).all()

    queues = []
    for limiter, route, depth, since in deepest:
        oldest = sa.select(tables.stages).where(
            _stage.app == reader.app,
            _stage.limiter == limiter,
            _stage.route == route,
            _stage.ready_at == since,
        )
        with suppress(Damaged):
            [row] = bulk.read(reader.connection, tables.stages, oldest.limit(1))
            run, stage = reader.run(row[0]), row_format.to_stage(row)
            reason = WaitExplainer(reader, run, [stage]).of(stage)
            queues.append(HeldQueue(stage.handler, depth, since, run.id, stage.position, reason))
    return queues
