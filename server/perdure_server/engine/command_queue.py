"""The commands that are waiting for a transaction, queued fairly among callers.

Each caller has two first-in, first-out queues: one for starting runs, and one for everything else.
Batches take from the queues round-robin, so a caller with a large backlog cannot starve the others.
"""

from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from perdure._shared import limits
from perdure_server.engine.commands.base import Command

PARTS_PER_BATCH = 1_000
# A batch with this many starts delays results and heartbeats by less than a tenth of a second.
_SHEDDABLE_PER_BATCH = 200
_BATCH_BYTES = 8 * limits.MIB
_SMALL_BYTES, _SMALL_PARTS, _SMALL_PER_BATCH = 4 * limits.KIB, 10, 100

_Queue = deque[Command[Any]]


class CommandQueue:
    def __init__(self) -> None:
        # The queues, by caller and by whether their commands start runs (`is_sheddable`). The queue that was served
        # least recently comes first.
        self._queues: dict[tuple[Hashable, bool], _Queue] = {}
        # Exactly the commands that are in `_queues`.
        self._waiting: set[Command[Any]] = set()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def __contains__(self, command: Command[Any]) -> bool:
        return command in self._waiting

    def put(self, command: Command[Any]) -> None:
        self._queue_of(command).append(command)
        self._waiting.add(command)

    def put_back(self, commands: Sequence[Command[Any]]) -> None:
        """Return commands to the front of their queues, in their original order."""
        for command in reversed(commands):
            self._queue_of(command).appendleft(command)
        self._waiting.update(commands)

    def take_batch(self) -> list[Command[Any]]:
        """Remove and return the next batch, in the order in which its commands may use the transaction's budget.

        First comes the head of each queue, if that command is small. Then come the commands for existing work, such
        as results, and last the commands that start runs.
        """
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
        """Move the queues of these commands to the back, and drop empty queues. Call this after `put_back`."""
        served = dict.fromkeys([(command.fairness_key, command.is_sheddable) for command in commands])
        waiting = {key: queue for key, queue in self._queues.items() if queue}
        self._queues = {key: queue for key, queue in waiting.items() if key not in served}
        self._queues |= waiting

    def _queue_of(self, command: Command[Any]) -> _Queue:
        key = (command.fairness_key, command.is_sheddable)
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
