"""The threads that run plain handlers and workflows' turns. They are daemons, so a stuck one can't block exit."""

import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

Job = Callable[[], None]

_IDLE_SECONDS = 10


class ThreadPool:
    """Starts a new thread whenever none is idle. The number of threads is bounded only by the worker's slots."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._idle = threading.Semaphore(0)
        self.is_closed = False

    def start(self, job: Job) -> None:
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="perdure-handler", daemon=True).start()
        self._jobs.put(job)

    def close(self) -> None:
        self.is_closed = True
        while self._idle.acquire(blocking=False):
            self._jobs.put(None)

    def _serve(self) -> None:
        while True:
            try:
                job = self._jobs.get(timeout=_IDLE_SECONDS)
            except Empty:
                if self._idle.acquire(blocking=False):
                    return
                continue

            if job is None:
                return
            job()
            del job
            self._idle.release()
