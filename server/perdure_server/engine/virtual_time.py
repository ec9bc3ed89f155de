"""The real engine on a clock that moves only when it is told to, and only when there is nothing to do."""

from collections.abc import Collection
from concurrent.futures import Future
from math import inf
from queue import SimpleQueue

from perdure_server.engine.engine import Engine
from perdure_server.engine.writer import Writer
from perdure_server.store.database import Database
from perdure_server.store.queries import policies, schedules, work_reads


class VirtualTimeWriter(Writer):
    """Time passes during `advance`, and while a caller waits for a run. It never passes during an attempt
    or a large operation.
    """

    def __init__(self, engine: Engine, database: Database, start: float, served: Collection[str]) -> None:
        self._served = list(served)
        self._now = start
        self._requests: SimpleQueue[tuple[float, Future[None]]] = SimpleQueue()
        self._target: tuple[float, Future[None]] | None = None
        engine.locked_pause = 0
        super().__init__(engine, database)

    def now(self) -> float:
        return self._now

    def advance(self, seconds: float) -> "Future[None]":
        """From any thread. The future is done when the time has passed and all has settled."""
        settled: Future[None] = Future()
        settled.set_running_or_notify_cancel()
        self._requests.put((seconds, settled))
        self._arrived.set()
        return settled

    def _detect_downtime(self) -> None:
        """A jump of this clock is no absence."""

    def _idle(self) -> None:
        if self._target is None and not self._requests.empty():
            seconds, settled = self._requests.get()
            self._target = (self._now + seconds, settled)

        if self._engine.wake_at <= self._now:
            return
        if self._engine.operations or not (self._target or self._engine.is_awaited) or not self._jump_clock():
            self._arrived.wait()

    def _jump_clock(self) -> bool:
        """Move to the next moment at which anything happens. Return False if the clock must stand."""
        with self._database.reading() as connection:
            if work_reads.has_work_for(connection, self._served):
                return False
            timers = [
                *work_reads.timers(connection, 1, []),
                *schedules.earliest(connection, 1),
                *policies.earliest_limiters(connection, 1),
            ]

        due = min((timer[0] for timer in timers), default=inf)

        if self._target is not None and due > self._target[0]:
            (self._now, settled), self._target = self._target, None
            settled.set_result(None)
        elif due == inf:
            return False
        else:
            self._now = max(self._now, due)
        return True
