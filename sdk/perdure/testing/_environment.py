"""The real server and a real worker, in this process, on a virtual clock."""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import Any, Self

from perdure._app.app import App
from perdure._client.async_client import AsyncClient
from perdure._client.client import Client
from perdure._definitions.arguments import Duration, seconds
from perdure._local.embedded import embedded
from perdure._shared import validation
from perdure._shared.enums import CancelReason
from perdure._shared.queues import EVERY_QUEUE
from perdure._worker.attempt import Attempt
from perdure._worker.worker import Worker
from perdure.testing._overrides import Overrides, with_overrides
from perdure_server.engine.virtual_time import VirtualTimeWriter
from perdure_server.server import Settings, serving

_LEASE_SECONDS = 30


class _TimekeepingWorker(Worker):
    _is_clock_stopped = True

    def _on_stuck(self, attempt: Attempt) -> None:
        """Report a timeout without waiting for the handler to stop.

        The server's virtual clock stands still during an attempt, so the server would never time the attempt out.
        """
        if attempt.token.reason is CancelReason.TIMEOUT:
            attempt.hand_back()


class _OnVirtualTime(embedded):
    _worker_type = _TimekeepingWorker
    writer: VirtualTimeWriter

    def __init__(self, app: App, db: str | None, start: float) -> None:
        super().__init__(app, queues=EVERY_QUEUE, drain_seconds=0)
        self._db = db
        self._start = start

    @asynccontextmanager
    async def _serving(self) -> AsyncIterator[str]:
        def make_writer(engine: Any, database: Any) -> VirtualTimeWriter:
            self.writer = VirtualTimeWriter(
                engine, database, self._start, self._app.handlers, self._has_rows_to_relay
            )
            return self.writer

        with tempfile.TemporaryDirectory(prefix="perdure-") as folder:
            db = self._db or f"sqlite:///{folder}/test.db"
            scratch = self._db is None
            async with serving(
                Settings(db, "127.0.0.1:0", _LEASE_SECONDS, "127.0.0.1:0", is_http_lazy=True, private=True),
                scratch=scratch,
                make_writer=make_writer,
            ) as addresses:
                yield addresses.grpc

    def _has_rows_to_relay(self) -> bool:
        jobs = None if self._worker is None else self._worker._database_jobs
        return jobs is not None and jobs.has_rows_to_relay()

    def pass_time(self, duration: Duration) -> "Future[None]":
        length = seconds(duration, "the duration")
        validation.check_seconds(length, "the duration", zero_allowed=True)
        return self.writer.advance(length)

    @property
    def now(self) -> datetime:
        return datetime.fromtimestamp(self.writer.now(), UTC)


class AsyncEnvironment:
    """The value of `async with Environment(...)`. Async handlers run on the test's own event loop."""

    def __init__(self, client: AsyncClient, engine: _OnVirtualTime) -> None:
        self.client = client
        self._engine = engine

    @property
    def now(self) -> datetime:
        """See `Environment.now`."""
        return self._engine.now

    async def advance(self, duration: Duration = 0) -> None:
        """See `Environment.advance`."""
        await asyncio.wrap_future(self._engine.pass_time(duration))


class Environment:
    """Runs `app` on the real engine and a virtual clock, for the length of a `with` or `async with` block.

    Start runs with `client`. The clock stands still while a handler runs. It moves when you call `advance`, and it
    skips idle time while `result`, `wait` or `watch` is waiting. The timeouts of those three are in real seconds.

    - `start` is the clock's first time. The default is now, and a time with no zone is taken as UTC.
    - `overrides` maps handlers, or their names, to the functions to run instead.
    - `db` is a database URL. The default is a temporary SQLite file.
    """

    client: Client

    def __init__(
        self,
        app: App,
        *,
        start: datetime | None = None,
        overrides: Overrides | None = None,
        db: str | None = None,
    ) -> None:
        begins = int(time.time()) if start is None else start.replace(tzinfo=start.tzinfo or UTC).timestamp()
        self._engine = _OnVirtualTime(with_overrides(app, overrides or {}), db, float(begins))

    @property
    def now(self) -> datetime:
        """The virtual time, in UTC."""
        return self._engine.now

    def advance(self, duration: Duration = 0) -> None:
        """Move the clock forward by `duration`, and return once all the work that is due by then has been done."""
        self._engine.pass_time(duration).result()

    def __enter__(self) -> Self:
        self.client = self._engine.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._engine.__exit__()

    async def __aenter__(self) -> AsyncEnvironment:
        return AsyncEnvironment(await self._engine.__aenter__(), self._engine)

    async def __aexit__(self, *_: object) -> None:
        await self._engine.__aexit__()
