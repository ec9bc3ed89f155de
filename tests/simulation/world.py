"""One seed's servers, workers and clients, from the first call until every run has ended."""

import logging
from collections import Counter
from contextlib import contextmanager
from random import Random

from tests.simulation import blows
from tests.simulation.checks import promptness, waits
from tests.simulation.checks.answers import Answers
from tests.simulation.checks.limits import Limits
from tests.simulation.checks.outcomes import Outcomes
from tests.simulation.clients import Clients
from tests.simulation.database import FaultyDatabase
from tests.simulation.faults import Faults
from tests.simulation.server import Server
from tests.simulation.stored import Stored
from tests.simulation.timeline import Broken, Timeline, require
from tests.simulation.worker import Worker

_LONGEST_SECONDS = 300
# The views' queries cost more than a step does, so only some commits have their sentences read.
_SENTENCES_EVERY = 8


class World:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.timeline = Timeline()
        self.tally = Counter()
        self.lease_seconds = random.choice([2, 3, 4])

        # A lone server on a database of its own never sweeps.
        server_count = random.choice([1, 1, 2, 2, 2, 3])
        self.faults = Faults(self.timeline, random, shared=server_count > 1)
        self.database = FaultyDatabase(self.timeline, self.faults, self._on_commit, shared=server_count > 1)
        self.servers = [Server(self, f"server{number}") for number in range(server_count)]
        self.workers = [Worker(self, f"worker{number}") for number in range(random.randint(2, 3))]
        self.clients = Clients(self)

        self.stored = Stored()
        # By run, in simulated time.
        self.changed_at = {}
        # That of the server whose step is under way.
        self._clock = 0.0
        self.answers = Answers(self.timeline, self.stored, self.tally)
        self._outcomes = Outcomes(self.stored)
        # Under these two faults a gate hears of an outcome in a later commit, or by its audit after a crash.
        self.gates_hear_at_once = {"contended", "locked gate"}.isdisjoint(self.faults.kinds)
        self.limits = Limits(self.stored, self.tally, follows_breakers=self.gates_hear_at_once)

    def play(self):
        with self.database.opened(), errors_raised():
            for each in (*self.servers, *self.workers, self.clients):
                each.start()
            blows.plan(self)

            try:
                while self.clients.unanswered:
                    self.timeline.advance()
                    if self.timeline.now > _LONGEST_SECONDS:
                        raise Broken(f"calls are never answered: {list(self.clients.unanswered.values())}")
            finally:
                for worker in self.workers:
                    worker.stop()

        require(not self.stored.open_runs(), "a run never ended")
        for run in self.stored.runs.values():
            self.tally["runs"] += 1
            self.tally[f"runs {run.status.lower()}"] += 1
            self.tally["workflows"] += self.stored.stages[run.id][0].is_workflow

    def replace(self, worker, delay):
        worker.stop()
        self.workers[self.workers.index(worker)] = successor = Worker(self, f"{worker.name}'")
        self.timeline.after(delay, successor.start)

    def before_step(self, server, commands):
        self._clock = server.clock
        self.timeline.note("step", server.name, *(type(command).__name__ for command in commands))
        promptness.check(self, server.clock)
        for command in commands:
            self._outcomes.note_command(command)

    def _on_commit(self, written):
        self.tally["commits"] += 1
        if not written:
            return

        self.tally["commits that changed a run"] += 1
        commit = self.stored.take_in(written)
        for (run_id, _), stage in sorted(commit.stages.items()):
            self.timeline.note(
                "stage", run_id, stage.name, stage.status.value, stage.attempt_count, stage.gate
            )

        self._outcomes.check(commit)
        promptness.check_leases(commit, self._clock, self.lease_seconds)
        self.limits.check(commit, self._clock, clocks_agree=len({each.offset for each in self.servers}) == 1)
        for run in commit.runs.values():
            self.changed_at[run.id] = self.timeline.now
            waits.check(self.stored, run)
            if self.tally["commits that changed a run"] % _SENTENCES_EVERY == 0:
                waits.check_sentences(self.stored, run, self.database.connection, self._clock)
                self.database.connection.rollback()


class _Raising(logging.Handler):
    def emit(self, record):
        raise Broken(f"the engine logged an error: {self.format(record)}")


@contextmanager
def errors_raised():
    """The engine survives its own bugs, and only its log tells of them."""
    log, handler = logging.getLogger("perdure.server"), _Raising(logging.ERROR)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
