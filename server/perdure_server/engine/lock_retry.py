"""Keeps the commands that ran into a lock, until it is time to try them again.

The commit loop is a single thread, so a long wait for one locked run would stall every caller. A command is therefore
set aside if another server has locked its run or a large operation is changing it, while the other commands go on.
"""

from collections.abc import Collection, Container, Hashable
from math import inf
from typing import Any

from perdure_server.engine.commands.base import Command

# The seconds until a retry, after a conflict on a run and after a conflict on any other row.
_RUN_LOCK_DELAY = 0.05
_OTHER_LOCK_DELAY = 0.5
_REMEMBERED_SECONDS = 30


class LockRetries:
    def __init__(self) -> None:
        self._retry_at: dict[Command[Any], float] = {}
        # The commands that conflicted even in a transaction of their own. They would fail any batch, so each is retried
        # alone. Every one of them is also in `_retry_at`.
        self._retry_alone: set[Command[Any]] = set()
        # The runs and admission queues that were recently found locked, each with the time at which that is forgotten.
        self._locked: dict[Hashable, float] = {}

    @property
    def next_due(self) -> float:
        return min(self._retry_at.values(), default=inf)

    def was_locked(self, row: Hashable) -> bool:
        """Whether a run or a queue was recently found locked, so that waiting for its lock is probably futile."""
        return row in self._locked

    def note_locks(self, locked: Collection[Hashable], acquired: Container[Hashable], now: float) -> None:
        """Record which runs, or which queues, a transaction found locked, and which it acquired."""
        if locked or self._locked:
            self._locked = {
                row: until for row, until in self._locked.items() if until > now and row not in acquired
            }
            self._locked |= dict.fromkeys(locked, now + _REMEMBERED_SECONDS)

    def defer(self, command: Command[Any], now: float, *, alone: bool = False) -> None:
        self._retry_at[command] = now + (_OTHER_LOCK_DELAY if alone else _RUN_LOCK_DELAY)
        if alone:
            self._retry_alone.add(command)

    def retry_now(self, now: float, *, even_alone: bool = True) -> None:
        """Make the deferred commands due, because what they are waiting for may have been released."""
        self._retry_at |= {
            each: now for each in self._retry_at if even_alone or each not in self._retry_alone
        }

    def remove(self, command: Command[Any]) -> bool:
        """Remove the command, and return whether it was deferred."""
        self._retry_alone.discard(command)
        return self._retry_at.pop(command, None) is not None

    def take_due(self, now: float) -> tuple[list[Command[Any]], list[Command[Any]]]:
        """Remove the commands that are due. Return those to retry in a batch, and those to retry alone.

        A retry time that lies too far ahead means that the clock went back, so that command counts as due.
        """
        due = [each for each, until in self._retry_at.items() if not now < until <= now + _OTHER_LOCK_DELAY]
        together = [each for each in due if each not in self._retry_alone]
        alone = [each for each in due if each in self._retry_alone]
        for command in due:
            self.remove(command)
        return together, alone
