"""A simulated server. It drives a real engine as the writer thread does, and notifies the other servers of commits."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf
from random import Random

from perdure._shared.errors import Unavailable
from perdure_server.engine.cluster import notifications
from perdure_server.engine.commands import policy_changes
from perdure_server.engine.commands.base import Command, Withdraw
from perdure_server.engine.engine import Engine
from tests.simulation.faults.database import Crash

_EPOCH = 1_800_000_000
_TRANSACTION_SECONDS = (0.002, 0.03)


@dataclass
class Call:
    reply: Callable
    arrived_at: float


def _send(script, result):
    try:
        return script.send(result)
    except StopIteration:
        return None


class Server:
    def __init__(self, world, name):
        self.name = name
        # How far this server's clock is ahead of simulated time.
        self.offset = _EPOCH
        self.calls = {}
        self._world = world
        self._engine = None
        self._has_run = False
        self._inbox = []
        self._alarm = None
        self._alarm_at = self._expected_at = inf

    @property
    def clock(self):
        return self._world.timeline.now + self.offset

    @property
    def has_operations(self):
        return self._engine is not None and bool(self._engine.operations)

    def start(self):
        world = self._world
        self._engine = Engine(world.database, world.lease_seconds, Random(world.random.getrandbits(64)))
        # This pause is longer than the real one. Otherwise most of a seed's transactions would be retries of one
        # lock.
        self._engine.locked_pause = 0.1
        self._expected_at, self._has_run = self.clock, False
        self._engine.bounds = world.bounds
        operations = self._engine.operations
        operations.advance = partial(self._advance_operation, operations, operations.advance)
        self._wake_in(0)
        self._finish_policy_changes(self._engine)

        if world.database.shared:
            self._engine.observers.append(self._notify_other_servers)
            self._send_notifications([(notifications.SWEEP,)])

    def crash(self):
        if self._engine is None:
            return

        self._world.tally["crashes between pieces"] += self._world.pieces.are_pending
        calls, self.calls = self.calls, {}
        self._engine, self._inbox, self._alarm, self._alarm_at = None, [], None, inf
        for call in calls.values():
            call.reply(Unavailable("the server is gone"))
        self._world.timeline.after(self._world.faults.choose_duration(0.1, 2), self.start)

    def move_clock(self, seconds):
        self.offset += seconds
        self._world.checks.limits.note_clock_jump()
        if self._engine is not None:
            self._wake_in(self._world.faults.choose_duration(0, 1))

    def ask(self, command, reply, wait=None):
        if self._engine is None:
            reply(Unavailable("the server is down"))
            return

        self.calls[command] = Call(reply, self._world.timeline.now)
        self._tell(command)
        if wait is not None:
            self._world.timeline.after(wait, self._withdraw, command)

    def ask_at_once(self, command):
        """Run the engine until it answers the command, and return the answer.

        A workflow's turn needs this, since it blocks while it reads its history.
        """
        answers = []
        self.ask(command, answers.append)
        if not answers:
            self._withdraw(command)
        while not answers:
            self._run_engine()
        return answers[0]

    def run_script(self, script, on_end, result=None):
        """Carry out the script's commands and reads, and then call `on_end` with the error that ended it, or None."""
        if isinstance(result, Exception):
            on_end(result)
        elif (wanted := _send(script, result)) is None:
            on_end(None)
        elif isinstance(wanted, Command):
            self.ask(wanted, partial(self.run_script, script, on_end))
        else:
            with self._world.database.reading() as connection:
                result = wanted(connection)
            self._world.timeline.after(0.01, self.run_script, script, on_end, result)

    def _finish_policy_changes(self, engine):
        def again(_):
            self._world.timeline.after(policy_changes.CHECK_SECONDS, self._finish_policy_changes, engine)

        if engine is self._engine:
            self.run_script(policy_changes.interrupted(self.clock), again)

    def _withdraw(self, command):
        if command in self.calls:
            self._tell(Withdraw(command))

    def _tell(self, command):
        if self._engine is not None:
            self._inbox.append(command)
            self._wake_in(0)

    def _wake_in(self, seconds):
        timeline = self._world.timeline
        if timeline.now + seconds + _TRANSACTION_SECONDS[1] < self._alarm_at:
            seconds += self._world.random.uniform(*_TRANSACTION_SECONDS)
            self._alarm, self._alarm_at = object(), timeline.now + seconds
            timeline.after(seconds, self._on_alarm, self._alarm)

    def _on_alarm(self, alarm):
        if alarm is self._alarm:
            self._run_engine()

    def _run_engine(self):
        """Pass the waiting commands to the engine, and deliver its answers.

        Nothing else drives the engine. A command's answer may come from any later call.
        """
        world, engine = self._world, self._engine
        commands, self._inbox = self._inbox, []
        self._alarm, self._alarm_at = None, inf
        if self.clock - self._expected_at > engine.lease_seconds / 3:
            engine.note_downtime()

        world.timeline.note("transaction", self.name, *(type(command).__name__ for command in commands))
        world.database.caller = self.name
        world.checks.before_transaction(commands, self.clock, is_first=not self._has_run)
        self._has_run = True
        try:
            answers = engine.run_once(commands, self.clock)
        except Crash:
            self.crash()
            return

        sleep = max(engine.wake_at - self.clock, 0)
        self._expected_at = self.clock + sleep
        self._wake_in(sleep)

        # Reply in order of arrival. The engine's own order can depend on memory addresses, which differ between
        # runs.
        for command in [each for each in self.calls if each in answers]:
            world.checks.check_answer(command, answers[command])
            self.calls.pop(command).reply(answers[command])

    def _advance_operation(self, operations, advance, transact, now):
        """Advance a large operation, and make the checks use the time at which the operation was decided."""
        if operations.current is not None:
            self._world.checks.clock = operations.current.decided_at
        return advance(transact, now)

    def _notify_other_servers(self, txn):
        if items := list(notifications.of_transaction(txn)):
            self._send_notifications(json.loads(json.dumps(items)))

    def _send_notifications(self, items):
        faults, after = self._world.faults, self._world.timeline.after
        for other in self._world.servers:
            if other is self or faults.occurs("lost notification"):
                continue

            after(
                faults.choose_duration(0.5, 4) if faults.occurs("late notification") else 0.005,
                other._tell,
                notifications.ReceiveNotifications(items),
            )
            if faults.occurs("repeated notification"):
                after(faults.choose_duration(0, 2), other._tell, notifications.ReceiveNotifications(items))
