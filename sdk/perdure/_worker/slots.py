"""The attempts that a worker holds. Each takes a slot until its handler stops and its result is answered."""

import threading
from collections import Counter
from collections.abc import Iterable

from perdure._worker.attempt import Attempt


class Slots:
    def __init__(self, size: int) -> None:
        self._size = size
        self._lock = threading.Lock()
        self._attempts: set[Attempt] = set()
        self._per_handler: Counter[str] = Counter()

        self.freed = threading.Event()
        self.occupied = threading.Event()

    @property
    def free(self) -> int:
        return self._size - len(self._attempts)

    def taken_by(self, handler: str) -> int:
        return self._per_handler[handler]

    def attempts(self) -> list[Attempt]:
        with self._lock:
            return list(self._attempts)

    def take(self, attempts: Iterable[Attempt]) -> None:
        with self._lock:
            for attempt in attempts:
                self._attempts.add(attempt)
                self._per_handler[attempt.handler] += 1
        self.occupied.set()

    def free_if_done(self, attempts: Iterable[Attempt]) -> None:
        with self._lock:
            done = [each for each in attempts if each.stopped and each.answered and each in self._attempts]
            for attempt in done:
                self._attempts.remove(attempt)
                self._per_handler[attempt.handler] -= 1
                attempt.outbox.detach()
        if done:
            self.freed.set()
