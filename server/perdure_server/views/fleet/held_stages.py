"""Lists the stages that policies are holding back, for the dashboard's pages of policies and of workers."""

from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import sqlalchemy as sa

from perdure_server.store import tables
from perdure_server.store.errors import Damaged
from perdure_server.views import stage_rows
from perdure_server.views.fleet.hold_counts import Hold, HoldCounts
from perdure_server.views.reader import ViewReader
from perdure_server.views.waiting.waiting_on import WaitExplainer

_stage = tables.stages.c


class Excerpt(NamedTuple):
    """Which part of each policy's list to read. An empty `policy` stands for every policy."""

    policy: str = ""
    offset: int = 0
    size: int = 5


class HeldQueue(NamedTuple):
    """The READY stages of one route that one limiter, which is the live state of a policy's limits, holds back."""

    handler: str
    depth: int
    since: float
    # These three describe the stage that has waited longest. `reason` is its `waiting_on`.
    run_id: str
    position: int
    reason: str


class HeldQueues(NamedTuple):
    queues: list[HeldQueue]
    has_more: bool
    # See `HoldCounts.is_complete`.
    is_complete: bool


class HeldByRoute(NamedTuple):
    counts: Counter[str]
    is_complete: bool


def held_queues(reader: ViewReader, excerpt: Excerpt | None) -> dict[str, HeldQueues]:
    """Return the deepest queues of each policy that limits stages, by the policy's name."""
    only, offset, size = excerpt or Excerpt()
    counts, found = HoldCounts(reader), {}
    for policy in reader.limiting_policies:
        if only in ("", policy.name):
            holds = counts.deepest(policy.name, offset + size + 1)[offset:]
            queues = []
            for hold in holds[:size]:
                with suppress(Damaged):
                    queues.append(_queue(reader, hold))
            found[policy.name] = HeldQueues(queues, len(holds) > size, counts.is_complete)
    return found


def held_by_route(reader: ViewReader, routes: list[str]) -> HeldByRoute:
    if not reader.limiting_policies:
        return HeldByRoute(Counter(), is_complete=True)
    holds = HoldCounts(reader)
    return HeldByRoute(holds.by_route(routes), holds.is_complete)


def _queue(reader: ViewReader, hold: Hold) -> HeldQueue:
    oldest = sa.select(_stage.run_id, _stage.position).where(
        _stage.app == reader.app,
        _stage.limiter == hold.oldest_in,
        _stage.route == hold.route,
        _stage.ready_at == hold.since,
    )
    run_id, position = hold.oldest or reader.connection.execute(oldest.limit(1)).one()
    run = reader.run(run_id)
    stage = stage_rows.at_position(reader, run, position)
    explainer = WaitExplainer(reader, run, [stage])
    reason = explainer.held(hold.limiter) or explainer.of(stage)
    return HeldQueue(stage.handler, hold.depth, hold.since, run.id, position, reason)
