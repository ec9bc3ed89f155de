"""The commands that are waiting for something, by what they wait for."""

from collections.abc import Collection, Hashable, Iterator
from typing import Any

from perdure_server.core.moment import AttemptKey
from perdure_server.engine.commands import Command
from perdure_server.engine.step import Step

# A topic is one of these with a run's id, or an attempt's key, or a poll.
RUN_ENDED, RUN_CHANGED = "ended", "changed"


class Parking:
    def __init__(self) -> None:
        # The inner dictionaries are ordered sets.
        self._by_topic: dict[Hashable, dict[Command[Any], None]] = {}
        self._parked: set[Command[Any]] = set()

    @property
    def has_run_waiters(self) -> bool:
        return any(command.watched_run for command in self._parked)

    def __contains__(self, command: Command[Any]) -> bool:
        return command in self._parked

    def add(self, command: Command[Any]) -> None:
        self._parked.add(command)
        for topic in command.topics:
            self._by_topic.setdefault(topic, {})[command] = None

    def remove(self, command: Command[Any]) -> bool:
        """Return whether it was waiting."""
        if command not in self._parked:
            return False

        self._parked.remove(command)
        for topic in command.topics:
            waiting = self._by_topic[topic]
            del waiting[command]
            if not waiting:
                del self._by_topic[topic]
        return True

    def waiting_for(self, topic: Hashable) -> Collection[Command[Any]]:
        return self._by_topic.get(topic, ())

    def run_waiters(self) -> list[Command[Any]]:
        return [command for command in self._parked if command.watched_run]

    def watched_attempts(self) -> list[AttemptKey]:
        return [topic for topic in self._by_topic if isinstance(topic, tuple) and len(topic) == 3]

    def woken_by(self, step: Step) -> Iterator[Command[Any]]:
        changes = step.moment.changes
        for poll in step.tasks:
            yield from self._by_topic.get(poll, ())

        for run in changes.runs.values():
            yield from self._by_topic.get((RUN_CHANGED, run.id), ())
            if run.status.is_terminal:
                yield from self._by_topic.get((RUN_ENDED, run.id), ())

        for key in step.ended_elsewhere:
            yield from self._by_topic.get(key, ())
        for key, attempt in changes.attempts.items():
            # A worker need not be told of an end that it reported itself.
            if attempt.result_digest is None:
                yield from self._by_topic.get(key, ())
