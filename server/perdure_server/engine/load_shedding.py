"""Refuses new runs while too many are waiting to be stored, so that an overloaded server finishes what it accepted."""

from collections import Counter, deque
from collections.abc import Hashable
from typing import Any

from perdure._shared import limits
from perdure._shared.errors import Overloaded
from perdure_server.engine.commands.base import Command
from perdure_server.engine.parts import Part
from perdure_server.engine.transaction import Transaction

_MAX_WAITING = 5_000
_MAX_WAITING_BYTES = 64 * limits.MIB


class LoadShedder:
    """Counts the commands that start runs and are not stored yet. Only the event loop's thread may use this."""

    def __init__(self) -> None:
        # Each counted command, by the part that starts its run.
        self._counted: dict[Part, Command[Any]] = {}
        self._stored: deque[Part] = deque()
        self._by_fairness_key: Counter[Hashable] = Counter()
        self._count = self._size = 0

    def admit(self, fairness_key: Hashable) -> None:
        """Raise `Overloaded` if too many commands, or too many bytes, are waiting.

        A caller with nothing waiting gets twice the limit, so that one busy caller does not shut out the others. The
        check reserves nothing, so commands that are admitted together can exceed the limit.
        """
        while self._stored:
            self._forget(self._stored.popleft())
        share = 1 if fairness_key in self._by_fairness_key else 2
        if self._count >= share * _MAX_WAITING or self._size >= share * _MAX_WAITING_BYTES:
            raise Overloaded("the server is overloaded: runs are being started faster than it can store them")

    def add(self, command: Command[Any]) -> None:
        if command.is_sheddable:
            self._counted[command.parts()[0]] = command
            self._change(command, 1)

    def remove(self, command: Command[Any]) -> None:
        if command.is_sheddable:
            self._forget(command.parts()[0])

    def observe(self, txn: Transaction) -> None:
        """Note which commands are stored, since a call then waits on for its result. The engine's thread calls this."""
        self._stored += filter(self._counted.__contains__, txn.decided)

    def _forget(self, part: Part) -> None:
        if command := self._counted.pop(part, None):
            self._change(command, -1)

    def _change(self, command: Command[Any], count: int) -> None:
        self._count += count
        self._size += count * command.size
        self._by_fairness_key[command.fairness_key] += count
        if not self._by_fairness_key[command.fairness_key]:
            del self._by_fairness_key[command.fairness_key]
