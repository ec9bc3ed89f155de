"""Threads for sync handlers and callbacks. They are daemons: one that is stuck can't keep a process alive."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")

_IDLE_SECONDS = 10


class Threads:
    """Starts a thread whenever none is idle. The worker's slots are what bounds them."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._idle = threading.Semaphore(0)

    def start(self, job: Callable[[], None]) -> None:
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="perdure-handler", daemon=True).start()
        self._jobs.put(job)

    async def run(self, function: Callable[[], T]) -> T:
        """A thread can't be interrupted, so a cancellation is raised only once the function has returned."""
        loop, finished = asyncio.get_running_loop(), asyncio.Event()
        returned: list[T] = []
        raised: list[BaseException] = []
        variables = contextvars.copy_context()

        def job() -> None:
            try:
                returned.append(variables.run(function))
            except BaseException as error:
                raised.append(error)
            with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                loop.call_soon_threadsafe(finished.set)

        self.start(job)
        try:
            await finished.wait()
        except asyncio.CancelledError:
            await finished.wait()
            raise
        if raised:
            raise raised.pop()
        return returned[0]

    def close(self) -> None:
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
