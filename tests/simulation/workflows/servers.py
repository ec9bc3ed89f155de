"""One real engine, or two, on one database in memory. Each call is answered before the next is made."""

import json
from random import Random

from perdure._shared.errors import PerdureError
from perdure.v1 import worker_service_pb2 as wire
from perdure_server.engine.cluster import notifications
from perdure_server.engine.commands.base import Withdraw
from perdure_server.engine.commands.worker_commands import Report
from perdure_server.engine.engine import Engine
from tests.simulation.faults.database import FaultyDatabase
from tests.simulation.workload import APP

# Leases are so long that none expires. A worker that gives up an attempt releases it instead.
_LEASE_SECONDS = 1e6
_EPOCH = 1_800_000_000.0


class _NoFaults:
    def occurs(self, kind):
        return False


def _nothing():
    """Return an empty report, whose only effect is to make an engine run a transaction."""
    return Report(APP, wire.ReportResultsRequest())


class Servers:
    def __init__(self, random, count, on_commit):
        self.now = _EPOCH
        self.database = FaultyDatabase(None, _NoFaults(), lambda _: None, shared=count > 1)
        self._random = random
        self._on_commit = on_commit
        self._engines = [self._new_engine(index) for index in range(count)]
        self._inboxes = [[] for _ in range(count)]

    @property
    def elapsed(self):
        return self.now - _EPOCH

    def ask(self, command):
        """Return the answer or the refusal. A command that would wait is withdrawn at once."""
        answer = self._run_engine(self._random.randrange(len(self._engines)), command, Withdraw(command))[
            command
        ]
        if type(answer) is PerdureError:
            raise answer
        return answer

    def fire_timers(self):
        self.ask(_nothing())

    def interrupt(self, *, crash):
        """Replace one engine, if `crash`.

        Either way, give the workers the grace period that follows a crash, so that a seed behaves the same with
        and without crashes.
        """
        if crash:
            index = self._random.randrange(len(self._engines))
            self._engines[index], self._inboxes[index] = self._new_engine(index), []
        for index, engine in enumerate(self._engines):
            engine.note_downtime()
            self._run_engine(index, _nothing())

    def _run_engine(self, index, *commands):
        heard, self._inboxes[index] = self._inboxes[index], []
        return self._engines[index].run_once([*heard, *commands], self.now)

    def _new_engine(self, index):
        def notify_other_server(txn):
            if items := list(notifications.of_transaction(txn)):
                self._inboxes[1 - index].append(
                    notifications.ReceiveNotifications(json.loads(json.dumps(items)))
                )

        engine = Engine(self.database, _LEASE_SECONDS, Random(self._random.getrandbits(64)))
        engine.observers.append(self._on_commit)
        if self.database.shared:
            engine.observers.append(notify_other_server)
        return engine
