"""Runs a worker's relays and sweepers, as tasks on its event loop."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Self

import sqlalchemy as sa

from perdure._database.database import is_contention
from perdure._database.handler import TransactionHandler
from perdure._database.outbox_table import OutboxTable
from perdure._rpc.transport import Connection
from perdure._util.worker_log import log
from perdure._worker.database.owner import Owner
from perdure._worker.database.queries import Queries
from perdure._worker.database.relay import Relay
from perdure._worker.database.sweeper import Sweeper
from perdure._worker.thread_pool import ThreadPool

_RETRY_SECONDS = 0.5
_WARNING_INTERVAL_SECONDS = 60
# When the worker stops, a job gets this long to finish what it has begun.
_STOP_SECONDS = 1
_ANSWER_SECONDS = 5


class DatabaseJobs:
    def __init__(
        self,
        handlers: Sequence[TransactionHandler],
        outboxes: Sequence[OutboxTable],
        connection: Connection,
        is_draining: Callable[[], bool],
    ) -> None:
        self._is_draining = is_draining
        self.owner = Owner(connection)
        self._threads = ThreadPool()
        self._relays = [
            Relay(each, Queries(each.database, self._threads), connection, self.owner) for each in outboxes
        ]

        # Of the handlers that share an engine, the one with the shortest time to keep sets the pace.
        by_engine = {each.database.engine: each for each in sorted(handlers, key=lambda h: -h.keep_seconds)}
        self._sweepers = [
            Sweeper(Queries(each.database, self._threads), self.owner, each.keep_seconds)
            for each in by_engine.values()
        ]
        # The tables may have been dropped since an earlier worker in this process saw them, as between two tests.
        for database in [each.database for each in handlers] + [each.database for each in outboxes]:
            database.has_tables = False

    async def __aenter__(self) -> Self:
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        jobs: list[Relay | Sweeper] = [*self._relays, *self._sweepers]
        self._tasks = [asyncio.create_task(self._repeat(job), name="perdure-database") for job in jobs]
        return self

    async def __aexit__(self, *_: object) -> None:
        self._stopping.set()
        try:
            await asyncio.wait(self._tasks, timeout=_STOP_SECONDS)
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=_STOP_SECONDS)
            self._threads.close()

    def has_rows_to_relay(self) -> bool:
        """Return whether a committed row is waiting. Call this from any thread but the event loop's."""
        with suppress(Exception):
            for relay in [] if self._stopping.is_set() else self._relays:
                if asyncio.run_coroutine_threadsafe(relay.has_waiting(), self._loop).result(_ANSWER_SECONDS):
                    return True
        return False

    async def _repeat(self, job: Relay | Sweeper) -> None:
        quiet_until = 0.0
        while not self._stopping.is_set():
            try:
                pause = await job.work()
            except Exception as error:
                pause = _RETRY_SECONDS
                # The end of a drain closes the connection to the server, so errors are to be expected then.
                if time.monotonic() > quiet_until and not self._is_draining() and _is_worth_a_warning(error):
                    quiet_until = time.monotonic() + _WARNING_INTERVAL_SECONDS
                    log.warning(
                        "cannot %s, and will keep trying: %s", job.description, getattr(error, "orig", error)
                    )

            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._stopping.wait()

        if isinstance(job, Relay):
            with suppress(sa.exc.SQLAlchemyError):
                await job.leave()


def _is_worth_a_warning(error: Exception) -> bool:
    """Workers that sweep at the same moment may wait for each other's locks, or both insert the fence."""
    if isinstance(error, sa.exc.DBAPIError):
        return not (is_contention(error) or isinstance(error, sa.exc.IntegrityError))
    return True
