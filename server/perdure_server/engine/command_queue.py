"""The commands that are waiting for the commit loop. Callers take turns, and each one's commands keep their order."""

from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from perdure._shared import limits
from perdure_server.engine.commands.base import Command

PARTS_PER_BATCH = 1_000
# Few enough that a batch of them keeps results and heartbeats waiting for under a tenth of a second.
_SHEDDABLE_PER_BATCH = 200
_BATCH_BYTES = 8 * limits.MIB
_SMALL_BYTES, _SMALL_PARTS, _SMALL_PER_BATCH = 4 * limits.KIB, 10, 100

_Queue = deque[Command[Any]]


class CommandQueue:
    def __init__(self) -> None:
        # By flow, and whether they are sheddable. The queue that was served least recently comes first.
        self._queues: dict[tuple[Hashable, bool], _Queue] = {}
        self._waiting: set[Command[Any]] = set()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def __contains__(self, command: Command[Any]) -> bool:
        return command in self._waiting

    def put(self, command: Command[Any]) -> None:
        self._queue_of(command).append(command)
        self._waiting.add(command)

    def put_back(self, commands: Sequence[Command[Any]]) -> None:
        """They go before the later commands of their flows."""
        for command in reversed(commands):
            self._queue_of(command).appendleft(command)
        self._waiting.update(commands)

    def take_batch(self) -> list[Command[Any]]:
        """In the order in which they get the step's room: a small command of each flow, then results, then starts."""
        queues = [queue for queue in self._queues.values() if queue]
        small = [queue for queue in queues if _is_small(queue[0])][:_SMALL_PER_BATCH]
        batch = [queue.popleft() for queue in small]
        batch += _round_robin(
            [queue for queue in queues if queue and not queue[0].is_sheddable], PARTS_PER_BATCH
        )
        batch += _round_robin(
            [queue for queue in queues if queue and queue[0].is_sheddable], _SHEDDABLE_PER_BATCH
        )
        self._waiting.difference_update(batch)
        return batch

    def note_served(self, commands: Iterable[Command[Any]]) -> None:
        """Their flows go to the back. It comes after what the step left has been put back."""
        served = dict.fromkeys([(command.flow, command.is_sheddable) for command in commands])
        waiting = {key: queue for key, queue in self._queues.items() if queue}
        self._queues = {key: queue for key, queue in waiting.items() if key not in served}
        self._queues |= waiting

    def _queue_of(self, command: Command[Any]) -> _Queue:
        key = (command.flow, command.is_sheddable)
        if (queue := self._queues.get(key)) is None:
            queue = self._queues[key] = deque()
        return queue


def _is_small(command: Command[Any]) -> bool:
    return command.size <= _SMALL_BYTES and len(command.parts()) <= _SMALL_PARTS


def _round_robin(queues: list[_Queue], parts_left: int) -> list[Command[Any]]:
    taken: list[Command[Any]] = []
    rotation, size = deque(queues), 0
    while rotation and parts_left > 0 and size < _BATCH_BYTES:
        queue = rotation.popleft()
        taken.append(command := queue.popleft())
        parts_left, size = parts_left - (len(command.parts()) or 1), size + command.size
        if queue:
            rotation.append(queue)
    return taken
