"""Defines `ViewReader`, which every view is given."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import sqlalchemy as sa

from perdure._shared import truncation
from perdure._shared.errors import NotFound
from perdure_server.core.model.route import Abilities, is_plain, parse
from perdure_server.core.model.run import Run
from perdure_server.core.policies.rules import Policies, Policy
from perdure_server.store.errors import Damaged, HalfWritten
from perdure_server.store.queries import live_workers, run_reads, work_reads
from perdure_server.store.queries import policies as stored_policies
from perdure_server.store.queries.live_workers import LiveWorker, LocalWorkers


@dataclass(frozen=True)
class ViewReader:
    """What a view reads through: one read transaction, on behalf of one application."""

    connection: sa.Connection
    app: str
    now: float
    local: LocalWorkers
    # What `policy_deadlocks.py` has found out in this transaction, by the name of a queue.
    deadlocked_queues: dict[str, bool] = field(default_factory=dict)
    # What `policy_holds.py` has found out in this transaction: whether a limiter is full, by its name.
    full_limiters: dict[str, bool] = field(default_factory=dict)

    @cached_property
    def policies(self) -> Policies:
        return Policies(self._policy_rows)

    @cached_property
    def limiting_policies(self) -> list[Policy]:
        """The application's policies that have a concurrency, a rate or a breaker, in order of name."""
        every = (self.policies.of_limiter(self.app, name) for _, name, _ in self._policy_rows)
        return [policy for policy in every if policy and policy.has_limiters]

    @cached_property
    def _policy_rows(self) -> list[tuple[str, str, bytes]]:
        return stored_policies.load(self.connection, self.app)

    @cached_property
    def workers(self) -> list[LiveWorker]:
        """The application's live workers on all servers, as people see them.

        A worker that has just moved to another server is listed by both servers, and is counted once.
        """
        by_age = sorted(self._every_worker, key=lambda worker: worker.last_seen)
        return list({(worker.worker_id, *worker.handlers): worker for worker in by_age}.values())

    @cached_property
    def abilities(self) -> list[Abilities]:
        """What each live worker can take. Workers that have the same id may differ in that."""
        return [worker.abilities for worker in self._every_worker]

    @cached_property
    def _every_worker(self) -> list[LiveWorker]:
        return live_workers.of_all_servers(self.connection, self.app, self.local, self.now)

    @cached_property
    def special_routes(self) -> list[str]:
        """The routes that are not plain and have a waiting stage."""
        return [route for _, route in work_reads.special_routes(self.connection, self.app)]

    @cached_property
    def served(self) -> frozenset[str]:
        """The plain routes that some worker serves, and those among `special_routes`."""
        plain = (name for each in self.abilities for name in each.origins if name not in each.missing_queues)
        return frozenset([*plain, *filter(self.serves, self.special_routes)])

    def serves(self, route: str) -> bool:
        if is_plain(route):
            return route in self.served
        return any(each.serves(parse(route)) for each in self.abilities)

    def runs(self, run_ids: Iterable[str]) -> list[Run]:
        """Read runs without their stages or context, leaving out those of other applications.

        Every view gets its runs here, so no view can show another application's run. Raises `HalfWritten` if a
        large change to one of the runs, which takes several transactions, is only partly stored.
        """
        found = [run for run in run_reads.runs(self.connection, run_ids) if run.app == self.app]
        if any(run.operation is not None for run in found):
            raise HalfWritten
        return found

    def run(self, run_id: str) -> Run:
        """Read one run as `runs` does, or raise `NotFound` or `Damaged`."""
        for run in self.runs([run_id]):
            if run.damage:
                raise Damaged(run.damage, run.id)
            return run
        raise NotFound(f"there is no run {truncation.quoted(run_id)}")
