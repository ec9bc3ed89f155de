"""The commands that are put off because another server or a large operation has their runs."""

from collections.abc import Container
from math import inf
from typing import Any

from perdure_server.engine.commands.base import Command

_RUN_LOCK_DELAY = 0.05
_OTHER_LOCK_DELAY = 0.5
_REMEMBERED_SECONDS = 30


class LockRetries:
    def __init__(self) -> None:
        self._retry_at: dict[Command[Any], float] = {}
        # Those that ran into a lock which is not a run's. They would spoil any batch, so they go by themselves.
        self._retry_alone: set[Command[Any]] = set()
        # Runs that were found locked, and so are not worth waiting for, by when to forget that.
        self._locked_runs: dict[str, float] = {}

    @property
    def next_due(self) -> float:
        return min(self._retry_at.values(), default=inf)

    def was_locked(self, run_id: str) -> bool:
        return run_id in self._locked_runs

    def note_locks(self, locked: set[str], acquired: Container[str], now: float) -> None:
        if locked or self._locked_runs:
            self._locked_runs = {
                run: until for run, until in self._locked_runs.items() if until > now and run not in acquired
            }
            self._locked_runs |= dict.fromkeys(locked, now + _REMEMBERED_SECONDS)

    def defer(self, command: Command[Any], now: float, *, alone: bool = False) -> None:
        self._retry_at[command] = now + (_OTHER_LOCK_DELAY if alone else _RUN_LOCK_DELAY)
        if alone:
            self._retry_alone.add(command)

    def retry_now(self, now: float) -> None:
        """What they are waiting for may be free."""
        self._retry_at = dict.fromkeys(self._retry_at, now)

    def remove(self, command: Command[Any]) -> bool:
        self._retry_alone.discard(command)
        return self._retry_at.pop(command, None) is not None

    def take_due(self, now: float) -> tuple[list[Command[Any]], list[Command[Any]]]:
        """Those for a batch, and the solitary ones. One that is due far ahead means that the clock went back."""
        due = [each for each, until in self._retry_at.items() if not now < until <= now + _OTHER_LOCK_DELAY]
        together = [each for each in due if each not in self._retry_alone]
        alone = [each for each in due if each in self._retry_alone]
        for command in due:
            self.remove(command)
        return together, alone
