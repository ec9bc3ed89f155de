"""Keeps the waiting task requests under each queue that they can take tasks from.

A worker's plain queues follow from its handlers. The queues of other routes can't be listed beforehand, since they
depend on the stages. So each is added when a stage is found in it, and is then matched against every worker.
"""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from perdure_server.core.model.route import is_plain
from perdure_server.engine.dispatch.task_requests import HandlerSet, Queue, TaskRequest

# The waiting task requests of each queue, as an ordered set. The request that is next in the round-robin comes first.
RequestsByQueue = dict[Queue, dict[TaskRequest, None]]


class WaitingRequests:
    def __init__(self) -> None:
        # A queue without any waiting request has no entry.
        self.by_queue: RequestsByQueue = {}
        # The known queues whose routes are not plain, as an ordered set.
        self.special: dict[Queue, None] = {}
        self._queues_of: dict[TaskRequest, list[Queue]] = {}
        # The queues of each worker, since `special` last changed.
        self._cache: WeakKeyDictionary[HandlerSet, list[Queue]] = WeakKeyDictionary()

    def add(self, task_request: TaskRequest) -> list[Queue]:
        """Add the request, and return its queues."""
        queues = self._queues_of[task_request] = self._queues_for(task_request)
        for queue in queues:
            self.by_queue.setdefault(queue, {})[task_request] = None
        return queues

    def remove(self, task_request: TaskRequest) -> list[Queue]:
        """Remove the request, and return the queues in which it was the last."""
        emptied = []
        for queue in self._queues_of.pop(task_request):
            waiting = self.by_queue[queue]
            del waiting[task_request]
            if not waiting:
                del self.by_queue[queue]
                emptied.append(queue)
        return emptied

    def learn(self, queue: Queue) -> bool:
        """Note that the queue exists, and return whether it is new."""
        if is_plain(queue.route) or queue in self.special:
            return False
        self.special[queue] = None
        self._cache.clear()
        for task_request, queues in self._queues_of.items():
            if _can_take(task_request, queue):
                self._queues_of[task_request] = [*queues, queue]
                self.by_queue.setdefault(queue, {})[task_request] = None
        return True

    def forget_all_but(self, kept: Iterable[Queue]) -> set[Queue]:
        """Forget the other queues that are not plain, and return them."""
        if forgotten := self.special.keys() - kept:
            self._cache.clear()
            for queue in forgotten:
                del self.special[queue]
                self.by_queue.pop(queue, None)
            for task_request, queues in self._queues_of.items():
                self._queues_of[task_request] = [each for each in queues if each not in forgotten]
        return forgotten

    def _queues_for(self, task_request: TaskRequest) -> list[Queue]:
        handler_set = task_request.handler_set
        if not self.special:
            return handler_set.queues
        if (queues := self._cache.get(handler_set)) is None:
            special = [each for each in self.special if _can_take(task_request, each)]
            queues = self._cache[handler_set] = [*handler_set.queues, *special]
        return queues


def _can_take(task_request: TaskRequest, queue: Queue) -> bool:
    return queue.app == task_request.app and task_request.handler_set.can_take(queue.route)
