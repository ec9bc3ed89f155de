"""Calls the checks of keys, entities and requests between runs.

These checks hold only plain data, so a deep copy of this object is a snapshot of them all.
"""

from perdure._shared.errors import Conflict
from perdure.v1.pipeline_pb2 import IF_OPEN_FAIL
from perdure_server.engine.commands.control_commands import Cancel, Rerun, Skip
from perdure_server.engine.commands.run_commands import Start, StartsRun
from tests.simulation.coordination.callers import RunCall
from tests.simulation.coordination.checks import open_runs, queue_rows
from tests.simulation.coordination.checks.accounts import Accounts
from tests.simulation.coordination.checks.calls import Calls
from tests.simulation.coordination.checks.change import Change
from tests.simulation.coordination.checks.keys import Keys, if_open_of
from tests.simulation.coordination.checks.messages import Messages
from tests.simulation.coordination.checks.requests import Requests
from tests.simulation.coordination.checks.windows import Windows
from tests.simulation.timeline import require


class Coordination:
    def __init__(self):
        self._accounts, self._calls = Accounts(), Calls()
        self._checks = [Keys(), Messages(), Windows(), Requests(), self._accounts, self._calls]
        self._rewound, self._cancels = set(), {}
        # The id of the run that each idempotency key has got.
        self._started = {}

    def after_commit(self, world, commit, commands, applied):
        self._rewound.update(each.request.run_id for each in commands if isinstance(each, Rerun | Skip))
        for request in (each.request for each in commands if isinstance(each, Cancel)):
            self._cancels[request.run_id] = request.force or self._cancels.get(request.run_id, False)
        starts = [*self._first_starts(world, commit, commands)]
        change = Change(world.stored, commit, applied, starts, self._rewound, self._cancels, world.tally)
        for each in self._checks:
            each.check(change)
        open_runs.check(change, world.database.connection)
        queue_rows.check(change)

    def check_answer(self, command, answer, tally):
        if isinstance(command, RunCall) and not isinstance(answer, Exception):
            self._calls.check_answer(command.request, answer)
        elif isinstance(command, StartsRun) and isinstance(answer, Conflict):
            pipeline = command.request.pipeline if isinstance(command, Start) else None
            may_fail = pipeline and not pipeline.HasField("debounce") and if_open_of(pipeline) == IF_OPEN_FAIL
            require(may_fail and "has an open run" in str(answer), "a start was refused:", answer)
            tally["starts refused for an open run"] += 1

    def at_end(self, world):
        queue_rows.check_nothing_is_left(world.stored)
        self._accounts.check_total(world.stored, world.tally)

    def _first_starts(self, world, commit, commands):
        """Yield each start with its reply. Check and leave out those that repeat the id of a stored run's start."""
        for command in (each for each in commands if isinstance(each, StartsRun)):
            reply, key = (
                command.reply_type.FromString(commit.receipts[command.request_id]),
                command.idempotency_key,
            )
            earlier = self._started.get(key)
            if earlier in world.stored.runs or earlier == reply.run_id:
                is_same = (reply.run_id, reply.existed) == (earlier, True)
                require(is_same, "a repeated id got another run:", key, earlier, reply.run_id)
                world.tally["repeated ids of starts and calls"] += 1
            elif reply.run_id in world.stored.runs:
                if key:
                    self._started[key] = reply.run_id
                yield command, reply
