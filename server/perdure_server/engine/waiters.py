"""The commands that are waiting for an event, such as long polls for tasks and waits for a run's result.

Each command names the *topics* that it waits for. After a transaction, only the commands whose topics that
transaction touched are asked for an answer again, so idle waiters cost nothing.
"""

from collections.abc import Collection, Hashable, Iterator
from typing import Any

from perdure_server.core.changes import AttemptKey
from perdure_server.engine.commands.base import Command
from perdure_server.engine.transaction import Transaction

# A topic is an `AttemptKey`, a `TaskRequest`, or a tuple of one of these constants and a run's id. The tuple of
# CALL_ANSWERED also has the call's number.
RUN_ENDED, RUN_CHANGED, CALL_ANSWERED = "ended", "changed", "answered"


class Waiters:
    def __init__(self) -> None:
        # The inner dictionaries are ordered sets, and are never empty.
        self._by_topic: dict[Hashable, dict[Command[Any], None]] = {}
        self._commands: dict[Command[Any], None] = {}

    def __contains__(self, command: Command[Any]) -> bool:
        return command in self._commands

    def __iter__(self) -> Iterator[Command[Any]]:
        return iter(self._commands)

    def add(self, command: Command[Any]) -> None:
        self._commands[command] = None
        for topic in command.topics:
            self._by_topic.setdefault(topic, {})[command] = None

    def remove(self, command: Command[Any]) -> bool:
        """Remove the command, and return whether it was waiting."""
        if command not in self._commands:
            return False

        del self._commands[command]
        for topic in command.topics:
            waiting = self._by_topic[topic]
            del waiting[command]
            if not waiting:
                del self._by_topic[topic]
        return True

    def waiting_for(self, topic: Hashable) -> Collection[Command[Any]]:
        return self._by_topic.get(topic, ())

    def run_waiters(self) -> Iterator[Command[Any]]:
        return (command for command in self._commands if command.watched_run)

    def watched_attempts(self) -> Iterator[AttemptKey]:
        return (key for command in self._commands for key in command.watched_attempts)

    def woken_by(self, txn: Transaction) -> Iterator[Command[Any]]:
        """Yield the commands whose topics the transaction has touched. A command may be yielded more than once."""
        changes = txn.ctx.changes
        for task_request in txn.tasks:
            yield from self.waiting_for(task_request)

        for run in changes.runs.values():
            yield from self.waiting_for((RUN_CHANGED, run.id))
            if run.status.is_terminal:
                yield from self.waiting_for((RUN_ENDED, run.id))

        for call in changes.answered:
            yield from self.waiting_for((CALL_ANSWERED, *call))
        for key in txn.ended_elsewhere:
            yield from self.waiting_for(key)
        for key, attempt in changes.attempts.items():
            if not attempt.was_reported:
                yield from self.waiting_for(key)
