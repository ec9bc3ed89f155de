"""A deterministic simulation of the real engine under faults. `World` runs one seed.

The servers, workers and clients in actors/ run on one thread, in simulated time, and take every random choice
from the seed, so a seed always gives the same trace. For the first seconds, faults/ breaks commits, messages,
processes and clocks. checks/ verifies the guarantees after every commit, and that every run ends once the faults
have stopped.
"""

import logging
from collections import Counter
from contextlib import contextmanager
from random import Random

from perdure._shared.limits import KIB
from perdure_server.engine.bounds import Bounds
from perdure_server.store import tables
from tests.simulation.actors.clients import Clients
from tests.simulation.actors.operator import Operator
from tests.simulation.actors.schedule_owner import ScheduleOwner
from tests.simulation.actors.server import Server
from tests.simulation.actors.worker import Worker
from tests.simulation.checks import blobs
from tests.simulation.checks.large_operations import Pieces
from tests.simulation.checks.runner import Checks
from tests.simulation.checks.stored_rows import Stored
from tests.simulation.coordination.callers import Callers
from tests.simulation.faults import data_loss, timed_faults
from tests.simulation.faults.database import Crash, FaultyDatabase
from tests.simulation.faults.injector import FAULT_PERIOD_SECONDS, Faults
from tests.simulation.timeline import InvariantViolation, Timeline

_LONGEST_SECONDS = 300
_CRASH_BETWEEN_PIECES = 0.05


class World:
    def __init__(self, seed, features):
        self.features = features
        self.random = random = Random(seed)
        self.timeline = Timeline()
        self.tally = Counter()
        self.lease_seconds = random.choice([2, 3, 4])

        # With such small bounds, ordinary commands become large operations, and crashes can fall between their
        # pieces.
        self.bounds = Bounds()
        if "pieces" in features:
            transaction, part, piece = (
                random.choice(each) * KIB for each in ([4, 16, 64], [3, 6, 12], [1, 3, 8])
            )
            self.bounds = Bounds(transaction, part, piece)

        # A single server does not share its database and so never sweeps, which tests that it needs no sweep.
        server_count = random.choice([1, 1, 2, 2, 2, 3])
        self.faults = Faults(self.timeline, random, shared=server_count > 1)
        self.database = FaultyDatabase(self.timeline, self.faults, self._on_commit, shared=server_count > 1)
        self.pieces = Pieces(self.database, self.tally)
        self.servers = [Server(self, f"server{number}") for number in range(server_count)]
        self.workers = [Worker(self, f"worker{number}") for number in range(random.randint(2, 3))]
        self.clients = Clients(self)
        self.operator = Operator(self)
        self.schedule_owner = ScheduleOwner(self)

        self.stored = Stored()
        self.checks = Checks(self)

    def play(self):
        with (
            self.database.opened(is_encrypted="encryption" in self.features),
            blobs.in_every_payload(self.features),
            errors_raised(),
        ):
            for each in (*self.servers, *self.workers, self.clients, self.operator, self.schedule_owner):
                each.start()
            Callers(self).start()
            timed_faults.plan(self)
            data_loss.plan(self)

            try:
                while not self._is_over():
                    self.timeline.advance()
                    if self.timeline.now > _LONGEST_SECONDS:
                        left = [
                            *self.clients.unanswered.values(),
                            *(run.id for run in self.stored.open_runs()),
                        ]
                        raise InvariantViolation(f"calls are never answered, or runs never end: {left}")
            finally:
                for worker in self.workers:
                    worker.stop()
            self.checks.at_end()

        for run in self.stored.runs.values():
            self.tally["runs"] += 1
            self.tally[f"runs {run.status.lower()}"] += 1
            self.tally["workflows"] += self.stored.stages[run.id][0].is_workflow

    def replace(self, worker, delay):
        worker.stop()
        self.workers[self.workers.index(worker)] = successor = Worker(self, f"{worker.name}'")
        self.timeline.after(delay, successor.start)

    def _is_over(self):
        is_done = self.operator.is_done and self.schedule_owner.is_done and not self.clients.unanswered
        return (
            is_done
            and not self.pieces.are_pending
            and all(run.follow_up_at is None for run in self.stored.runs.values())
            and not any(map(self.database.keys, (tables.cleanups, tables.policy_changes)))
        )

    def _on_commit(self, written):
        self.tally["commits"] += 1
        if written := self.pieces.rows_of_whole_operations(list(written)):
            self.checks.after_commit(written)

        # A large operation is half applied only briefly, so few random crashes would hit it. Crash there on
        # purpose.
        may_crash = self.pieces.are_pending and "server crash" in self.faults.kinds
        if (
            may_crash
            and self.timeline.now < FAULT_PERIOD_SECONDS
            and self.random.random() < _CRASH_BETWEEN_PIECES
        ):
            self.faults.count("server crash")
            raise Crash


class _Raising(logging.Handler):
    def emit(self, record):
        raise InvariantViolation(f"the engine logged an error: {self.format(record)}")


@contextmanager
def errors_raised():
    """Fail the seed if the engine logs an error. The engine catches its own bugs, so only its log shows them."""
    log, handler = logging.getLogger("perdure.server"), _Raising(logging.ERROR)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
