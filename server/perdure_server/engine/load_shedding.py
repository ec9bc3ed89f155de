"""Bounds the new work that waits to be stored, so that a server under overload keeps up with what it has taken."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

from perdure._shared import limits
from perdure._shared.errors import Overloaded
from perdure_server.engine.commands.base import Command

_MAX_WAITING = 5_000
_MAX_WAITING_BYTES = 64 * limits.MIB


class LoadShedder:
    """It belongs to the event loop."""

    def __init__(self) -> None:
        self._by_flow: Counter[Hashable] = Counter()
        self._count = self._size = 0

    def admit(self, flow: Hashable) -> None:
        """What is admitted together may go past the bound. A caller with nothing waiting has twice the room."""
        share = 1 if flow in self._by_flow else 2
        if self._count >= share * _MAX_WAITING or self._size >= share * _MAX_WAITING_BYTES:
            raise Overloaded("the server is overloaded: runs are being started faster than it can store them")

    def add(self, command: Command[Any]) -> None:
        if command.is_sheddable:
            self._change(command, 1)

    def remove(self, command: Command[Any]) -> None:
        if command.is_sheddable:
            self._change(command, -1)

    def _change(self, command: Command[Any], count: int) -> None:
        self._count += count
        self._size += count * command.size
        self._by_flow[command.flow] += count
        if not self._by_flow[command.flow]:
            del self._by_flow[command.flow]
