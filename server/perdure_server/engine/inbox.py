"""The commands that are waiting for the commit loop.

The event loop and the news thread put them, and the writer's thread takes them.
"""

from collections import deque
from typing import Any

from perdure import _limits as limits
from perdure._errors import Overloaded
from perdure_server.engine.commands import Command

_BATCH_BYTES = 8 * limits.MIB
_URGENT_PER_BATCH = 1_000
# Few enough that a batch of them keeps results and heartbeats waiting for under a tenth of a second.
_SHEDDABLE_PER_BATCH = 200

_MOST_WAITING = 5_000
_MOST_WAITING_BYTES = 64 * limits.MIB


class Inbox:
    """New work goes last and is bounded, so that a server under overload keeps up with what it has taken."""

    def __init__(self) -> None:
        self._urgent: deque[Command[Any]] = deque()
        self._sheddable: deque[Command[Any]] = deque()
        # Each is written by one thread alone, since only the event loop puts sheddable commands.
        self._bytes_put = self._bytes_taken = 0

    def __bool__(self) -> bool:
        return bool(self._urgent or self._sheddable)

    def admit(self) -> None:
        """Refuse new work if too much is waiting. What is admitted together may go past the bound."""
        if (
            len(self._sheddable) >= _MOST_WAITING
            or self._bytes_put - self._bytes_taken >= _MOST_WAITING_BYTES
        ):
            raise Overloaded("the server is overloaded: runs are being started faster than it can store them")

    def put(self, command: Command[Any], *companions: Command[Any]) -> None:
        if command.is_sheddable:
            self._bytes_put += command.size
        (self._sheddable if command.is_sheddable else self._urgent).extend([command, *companions])

    def take_batch(self) -> list[Command[Any]]:
        urgent = _take(self._urgent, _URGENT_PER_BATCH)
        sheddable = _take(self._sheddable, _SHEDDABLE_PER_BATCH)
        self._bytes_taken += sum(command.size for command in sheddable)
        return urgent + sheddable


def _take(commands: deque[Command[Any]], count: int) -> list[Command[Any]]:
    taken: list[Command[Any]] = []
    size = 0
    while commands and len(taken) < count and size < _BATCH_BYTES:
        taken.append(commands.popleft())
        size += taken[-1].size
    return taken
