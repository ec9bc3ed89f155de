"""The commands that are put off because another server or a large operation has their runs."""

from collections.abc import Container
from math import inf
from typing import Any

from perdure_server.engine.commands.base import Command

_FOR_A_RUN_SECONDS = 0.05
_FOR_THE_UNKNOWN_SECONDS = 0.5
_REMEMBERED_SECONDS = 30


class Deferrals:
    def __init__(self) -> None:
        self._until: dict[Command[Any], float] = {}
        # Those that ran into a lock which is not a run's. They would spoil any batch, so they go by themselves.
        self._solitary: set[Command[Any]] = set()
        # Runs that were found locked, and so are not worth waiting for, by when to forget that.
        self._stuck: dict[str, float] = {}

    @property
    def next_due(self) -> float:
        return min(self._until.values(), default=inf)

    def is_stuck(self, run_id: str) -> bool:
        return run_id in self._stuck

    def note_locks(self, locked: set[str], gained: Container[str], now: float) -> None:
        if locked or self._stuck:
            self._stuck = {
                run: until for run, until in self._stuck.items() if until > now and run not in gained
            }
            self._stuck |= dict.fromkeys(locked, now + _REMEMBERED_SECONDS)

    def defer(self, command: Command[Any], now: float, *, solitary: bool = False) -> None:
        self._until[command] = now + (_FOR_THE_UNKNOWN_SECONDS if solitary else _FOR_A_RUN_SECONDS)
        if solitary:
            self._solitary.add(command)

    def hurry(self, now: float) -> None:
        """What they are waiting for may be free."""
        self._until = dict.fromkeys(self._until, now)

    def remove(self, command: Command[Any]) -> bool:
        self._solitary.discard(command)
        return self._until.pop(command, None) is not None

    def take_due(self, now: float) -> tuple[list[Command[Any]], list[Command[Any]]]:
        """Those for a batch, and the solitary ones. One that is due far ahead means that the clock went back."""
        due = [
            each for each, until in self._until.items() if not now < until <= now + _FOR_THE_UNKNOWN_SECONDS
        ]
        together = [each for each in due if each not in self._solitary]
        alone = [each for each in due if each in self._solitary]
        for command in due:
            self.remove(command)
        return together, alone
