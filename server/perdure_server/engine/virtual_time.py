"""Runs the real engine on a virtual clock, so that a test of a month-long sleep finishes at once.

The clock moves only when the engine has nothing to do, and then jumps straight to the next timer.
"""

from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from math import inf
from queue import SimpleQueue
from typing import Any

from sqlalchemy import Connection

from perdure_server.core.model.route import parse
from perdure_server.engine.engine import Engine
from perdure_server.engine.writer import Writer
from perdure_server.store.database import Database
from perdure_server.store.queries import coordination, policies, schedules, work_reads

_HELD_SECONDS = 0.01


class VirtualTimeWriter(Writer):
    """A writer whose time passes only during `advance`, or while a caller waits for a run.

    Time stands still during an attempt or a large operation, and while a stage is queued for one of the `served`
    handlers. It also does while `is_held` says that work is on its way to the server.
    """

    def __init__(
        self,
        engine: Engine,
        database: Database,
        start: float,
        served: Collection[str],
        is_held: Callable[[], bool] = lambda: False,
    ) -> None:
        self._is_held = is_held
        self._served = list(served)
        self._now = start
        self._requests: SimpleQueue[tuple[float, Future[None]]] = SimpleQueue()
        # The time that the current call of `advance` must reach, and the future to resolve then.
        self._target: tuple[float, Future[None]] | None = None
        engine.locked_pause = 0
        super().__init__(engine, database)

    def now(self) -> float:
        return self._now

    def advance(self, seconds: float) -> "Future[None]":
        """Move the clock forward. Any thread may call this.

        The returned future is resolved once the time has passed and all the work that became due is done.
        """
        settled: Future[None] = Future()
        settled.set_running_or_notify_cancel()
        self._requests.put((seconds, settled))
        self._arrived.set()
        return settled

    def _detect_downtime(self) -> None:
        """Do nothing, because a jump of the virtual clock is not downtime."""

    def _idle(self) -> None:
        if self._target is None and not self._requests.empty():
            seconds, settled = self._requests.get()
            self._target = (self._now + seconds, settled)

        if self._engine.wake_at <= self._now:
            return
        if self._engine.operations or not (self._target or self._engine.is_awaited) or not self._jump_clock():
            self._arrived.wait()

    def _jump_clock(self) -> bool:
        """Move the clock to the next timer, or to the target if that is earlier.

        Return False if the clock can't move.
        """
        with self._database.reading() as connection:
            if work_reads.has_work_for(connection, [*self._served, *self._special_routes(connection)]):
                return False
            timers: list[tuple[Any, ...]] = [
                *work_reads.timers(connection, 1, []),
                *schedules.earliest(connection, 1),
                *coordination.follow_ups(connection, 1),
                *policies.earliest_limiters(connection, 1),
            ]

        if self._is_held():
            self._arrived.wait(_HELD_SECONDS)
            return True

        due = min((timer[0] for timer in timers), default=inf)

        if self._target is not None and due > self._target[0]:
            (self._now, settled), self._target = self._target, None
            settled.set_result(None)
        elif due == inf:
            return False
        else:
            self._now = max(self._now, due)
        return True

    def _special_routes(self, connection: Connection) -> Iterator[str]:
        """Yield the routes that are not plain and that a worker serves, or may serve once it has connected."""
        for app, text in work_reads.special_routes(connection):
            route, workers = parse(text), self._engine.local_workers(app).workers
            if any(each.abilities.serves(route) for each in workers) or (
                not workers and route.handler in self._served
            ):
                yield text
