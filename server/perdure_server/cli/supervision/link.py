"""The connection from a process of `perdure worker` to its supervisor, if it has one."""

import asyncio
import os
import socket
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from perdure import Worker
from perdure._util.stop_signals import on_stop_signal


class Link:
    """The link of a worker that has no supervisor."""

    is_supervised = False

    def worker_id(self, given: str | None) -> str | None:
        return given

    def on_stop(self, stop: Callable[[], None]) -> None:
        on_stop_signal(stop)

    async def serve(self, worker: Worker) -> None:
        await worker.run()


class SupervisorLink(Link):
    """The worker sends one byte when it has started. The supervisor sends one for each stop signal that it gets."""

    is_supervised = True

    def __init__(self, connection: socket.socket, number: int) -> None:
        self._connection = connection
        self._number = number
        self._stop_requests: Counter[str] = Counter()
        os.register_at_fork(after_in_child=connection.close)

    def worker_id(self, given: str | None) -> str | None:
        return f"{given}-{self._number}" if given else None

    def on_stop(self, stop: Callable[[], None]) -> None:
        # A service manager may signal both the supervisor and this process. That must count as one request to stop,
        # since a second request ends the drain.
        def count(source: str) -> None:
            with lock:
                self._stop_requests[source] += 1
                is_new = all(
                    self._stop_requests[source] > n
                    for other, n in self._stop_requests.items()
                    if other != source
                )
            if is_new:
                stop()

        def listen() -> None:
            with suppress(OSError):
                while self._connection.recv(1):
                    count("supervisor")

        lock = threading.RLock()
        on_stop_signal(lambda: count("signal"))
        threading.Thread(target=listen, name="perdure-supervised", daemon=True).start()

    async def serve(self, worker: Worker) -> None:
        async with worker:
            self._connection.sendall(b".")
            await asyncio.wrap_future(worker._drained)


# `worker_program.py` replaces this before it runs the command.
current = Link()
