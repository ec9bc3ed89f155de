"""Counts the READY stages that policies hold back now.

A stage's `limiter` column does not say that by itself. The engine moves a stage to a full limiter's queue only when a
worker asks for it, and leaves it there until a worker takes it. So the stages in the queues of full limiters are
counted by the database, and the *unsorted* stages, which are all the others, are checked against the policies here.
A stage that several policies hold is counted once.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import sqlalchemy as sa

from perdure_server.core.model.route import parse
from perdure_server.core.policies.limiter import HAS_CAPACITY
from perdure_server.core.policies.rules import Policy, limiters_of, split_limiter
from perdure_server.store import bulk, row_format, tables
from perdure_server.store.errors import Damaged
from perdure_server.store.queries import run_reads
from perdure_server.views.reader import ViewReader
from perdure_server.views.waiting import policy_holds

MOST_CHECKED = 1_000
_STAGES_PER_READ = 100
# The engine checks a limiter this soon if it has room, but another limiter blocks its stages.
_SOON_SECONDS = 3
_MOST_DUE_SOON = 200
_stage, _limiter = tables.stages.c, tables.limiters.c


class Hold(NamedTuple):
    """The stages of one route that one limiter holds back."""

    limiter: str
    route: str
    depth: int
    since: float
    # The limiter in whose queue the oldest of the stages is. It is empty for the route's own queue.
    oldest_in: str
    # That stage's run and position, if they are known already.
    oldest: tuple[str, int] | None = None

    def plus(self, other: "Hold") -> "Hold":
        return min(self, other, key=lambda hold: hold.since)._replace(depth=self.depth + other.depth)


class HoldCounts:
    def __init__(self, reader: ViewReader) -> None:
        self._reader = reader
        self._is_ready = (_stage.app == reader.app) & _stage.ready_at.is_not(None)
        self._unsorted: dict[tuple[str, str], Hold] = {}
        # False if there were more than `MOST_CHECKED` stages to check one by one, so that the counts may be too low.
        self.is_complete = True
        self._checked_one_by_one: list[Policy] = []
        for hold in self._unsorted_holds():
            _add(self._unsorted, hold)

    def of_policy(self, name: str) -> int:
        depth = self._reader.connection.scalar(sa.select(sa.func.sum(self._queues(name).c.depth)))
        return int(depth or 0) + sum(hold.depth for hold in self._unsorted_of(name))

    def may_hold_more(self, name: str) -> bool:
        return not self.is_complete and any(policy.name == name for policy in self._checked_one_by_one)

    def by_route(self, routes: list[str]) -> Counter[str]:
        queue = self._queues(None).c
        query = sa.select(queue.route, sa.func.sum(queue.depth)).where(queue.route.in_(routes))
        found = self._reader.connection.execute(query.group_by(queue.route))
        counts = Counter({route: int(depth) for route, depth in found})
        for hold in self._unsorted.values():
            counts[hold.route] += hold.depth
        return counts

    def deepest(self, name: str, count: int) -> list[Hold]:
        """Return the policy's `count` deepest holds, the deepest first."""
        queues, unsorted = self._queues(name), self._unsorted_of(name)
        query = sa.select(queues).order_by(queues.c.depth.desc(), queues.c.limiter, queues.c.route)
        rows = [*self._reader.connection.execute(query.limit(count))]
        if unsorted:
            limiters = {hold.limiter for hold in unsorted}
            rows += self._reader.connection.execute(query.where(queues.c.limiter.in_(limiters)))

        holds = {(row[0], row[1]): Hold(row[0], row[1], row[2], row[3], row[0]) for row in rows}
        for hold in unsorted:
            _add(holds, hold)
        return sorted(holds.values(), key=lambda hold: (-hold.depth, hold.limiter, hold.route))[:count]

    def _unsorted_of(self, name: str) -> list[Hold]:
        return [hold for hold in self._unsorted.values() if split_limiter(hold.limiter)[0] == name]

    def _queues(self, name: str | None) -> sa.Subquery:
        """Select the queues of the full limiters of one policy, or of all."""
        in_range = _stage.limiter > ""
        if name is not None:
            first, end = limiters_of(name)
            in_range = (_stage.limiter >= first) & (_stage.limiter < end)
        figures = (sa.func.count().label("depth"), sa.func.min(_stage.ready_at).label("since"))
        query = sa.select(_stage.limiter, _stage.route, *figures)
        query = query.where(self._is_ready, in_range, _stage.limiter.not_in(self._with_room))
        return query.group_by(_stage.limiter, _stage.route).subquery()

    @cached_property
    def _with_room(self) -> sa.CompoundSelect[tuple[str]]:
        """Select the names of the limiters that have both room and a queue, and the empty name."""
        reader = self._reader
        of_app = _limiter.app == reader.app
        is_due_soon = (_limiter.due_at > HAS_CAPACITY) & (_limiter.due_at <= reader.now + _SOON_SECONDS)
        due_soon = sa.select(tables.limiters).where(of_app, is_due_soon).limit(_MOST_DUE_SOON)
        names = [
            limiter.name
            for limiter in map(row_format.to_limiter, reader.connection.execute(due_soon).all())
            if limiter.capacity(reader.policies.of_limiter(reader.app, limiter.name), reader.now)
        ]
        return sa.union_all(
            sa.select(_limiter.name).where(of_app, _limiter.due_at == HAS_CAPACITY),
            sa.select(_limiter.name).where(of_app, _limiter.name.in_(names)),
            sa.select(sa.literal("")),
        )

    def _unsorted_holds(self) -> Iterator[Hold]:
        counted: set[str] = set()
        to_check = self._checked_one_by_one
        for policy in filter(self._may_be_full, self._reader.limiting_policies):
            if not policy.handler or policy.pipeline or policy.labels or policy.per_label:
                to_check.append(policy)
            elif policy.handler not in counted and policy_holds.is_full(self._reader, policy.limiter_for({})):
                counted.add(policy.handler)
                yield from self._all_of_handler(policy)

        handlers = {policy.handler for policy in to_check}
        if "" in handlers:
            yield from self._one_by_one(_stage.route.not_in(self._routes(counted)))
        elif handlers - counted:
            yield from self._one_by_one(_stage.route.in_(self._routes(handlers - counted)))

    def _may_be_full(self, policy: Policy) -> bool:
        first, end = limiters_of(policy.name)
        of_policy = (_limiter.app == self._reader.app, _limiter.name >= first, _limiter.name < end)
        query = sa.select(sa.exists().where(*of_policy, _limiter.due_at > HAS_CAPACITY))
        return bool(self._reader.connection.scalar(query))

    def _routes(self, handlers: set[str]) -> list[str]:
        special = self._reader.special_routes if handlers else []
        return [*handlers, *(route for route in special if parse(route).handler in handlers)]

    def _all_of_handler(self, policy: Policy) -> Iterator[Hold]:
        """Count the unsorted stages of a policy that has one limiter for all of a handler's stages."""
        query = sa.select(_stage.limiter, _stage.route, sa.func.count(), sa.func.min(_stage.ready_at)).where(
            self._is_ready,
            _stage.limiter.in_(self._with_room),
            _stage.route.in_(self._routes({policy.handler})),
        )
        found = self._reader.connection.execute(query.group_by(_stage.limiter, _stage.route))
        for queue, route, depth, since in found.all():
            yield Hold(policy.limiter_for({}), route, depth, since, queue)

    def _one_by_one(self, condition: sa.ColumnElement[bool]) -> Iterator[Hold]:
        connection = self._reader.connection
        query = sa.select(_stage.run_id, _stage.position)
        query = query.where(self._is_ready, _stage.limiter.in_(self._with_room), condition)
        keys = [(run_id, position) for run_id, position in connection.execute(query.limit(MOST_CHECKED + 1))]
        self.is_complete = len(keys) <= MOST_CHECKED

        keys = sorted(keys[:MOST_CHECKED])
        for start in range(0, len(keys), _STAGES_PER_READ):
            some = keys[start : start + _STAGES_PER_READ]
            runs = {run.id: run for run in run_reads.runs(connection, {run_id for run_id, _ in some})}
            for row in bulk.select_undamaged(connection, tables.stages, some):
                with suppress(Damaged):
                    run, stage = runs.get(row[0]), row_format.to_stage(row)
                    if run and not run.damage and (limiter := policy_holds.holder(self._reader, run, stage)):
                        since = stage.ready_at or self._reader.now
                        yield Hold(limiter, stage.route, 1, since, stage.limiter, (run.id, stage.position))


def _add(holds: dict[tuple[str, str], Hold], hold: Hold) -> None:
    key = (hold.limiter, hold.route)
    holds[key] = holds[key].plus(hold) if key in holds else hold
