"""A server and a worker inside the calling process."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, asynccontextmanager, closing
from typing import Any

from perdure._app.app import App
from perdure._client.async_client import AsyncClient
from perdure._client.client import Client
from perdure._definitions.arguments import Duration, seconds
from perdure._shared.errors import InvalidRequest
from perdure._util.background import in_background
from perdure._worker.worker import Worker

# No call has a deadline as far away as this.
_LONGEST_CALL_SECONDS = 3600


class embedded:
    """Run a server and a worker for `app` in this process, for the length of a `with` block.

    The block gets a `Client`. With `async with` it gets an `AsyncClient`, and async handlers run on its
    loop. Runs that are still open at the end go on the next time that `db` is served. Only this process can
    call the server, at `client.address`, unless `listen` gives an address for others too. If `db` has keys,
    `api_key` must be an admin's.
    """

    _worker_type = Worker

    def __init__(
        self,
        app: App,
        db: str = "sqlite:///perdure.db",
        *,
        listen: str | None = None,
        api_key: str | None = None,
        lease_seconds: Duration = 30,
        slots: int = 100,
        drain_seconds: Duration = 30,
    ) -> None:
        self._app = app
        # The environment's key and TLS are for some other server.
        self._access: dict[str, Any] = {"api_key": api_key or "", "tls": False}
        self._server_options: dict[str, Any] = {
            "db": db,
            "listen": listen or "127.0.0.1:0",
            "lease_seconds": seconds(lease_seconds, "lease_seconds"),
            "private": not listen,
        }
        self._worker: Worker | None = None
        self._worker_options: dict[str, Any] = {
            "slots": slots,
            "drain_seconds": drain_seconds,
            **self._access,
        }

    def __enter__(self) -> Client:
        with ExitStack() as stack:
            address = stack.enter_context(self._server())
            client = stack.enter_context(Client(address, **self._access))
            if self._app.handlers:
                self._worker = self._worker_type(self._app, address, **self._worker_options)
                stack.enter_context(in_background("worker", self._worker))
            self._stack = stack.pop_all()
        return client

    def __exit__(self, kind: object = None, *_: object) -> None:
        with self._stack:
            if self._worker is None:
                return
            # The drain is waited for here, so that the server is still up whenever a Ctrl-C cuts it short.
            try:
                if kind is KeyboardInterrupt:
                    self._explain_drain()
                self._worker.stop()
                self._worker._drained.result()
            except KeyboardInterrupt:
                self._worker.stop(drain_seconds=0)
                raise

    async def __aenter__(self) -> AsyncClient:
        async with AsyncExitStack() as stack:
            server = ExitStack()
            stack.push_async_callback(asyncio.to_thread, server.close)
            address = await asyncio.to_thread(server.enter_context, self._server())

            client = await stack.enter_async_context(AsyncClient(address, **self._access))
            if self._app.handlers:
                self._worker = self._worker_type(self._app, address, **self._worker_options)
                await stack.enter_async_context(self._worker)
            self._async_stack = stack.pop_all()
        return client

    async def __aexit__(self, kind: object = None, *_: object) -> None:
        # Under `asyncio.run`, Ctrl-C arrives as a cancellation.
        if kind in (KeyboardInterrupt, asyncio.CancelledError):
            self._explain_drain()
        await self._async_stack.aclose()

    def _explain_drain(self) -> None:
        """This is printed and not logged, because a person is waiting, and a script seldom sets up logging."""
        if self._worker is None or not self._worker._drain_seconds:
            return
        self._worker.stop()
        if running := self._worker._running_handlers():
            sys.stderr.write(
                f"perdure: waiting up to {self._worker._drain_seconds:g} s for {', '.join(map(repr, running))} "
                "to finish. Press Ctrl-C again to stop now; what is unfinished runs again at the next start.\n"
            )

    def _server(self) -> AbstractContextManager[str]:
        """It has a loop to itself, so that a handler which blocks its own can't stop it."""
        _check_clock()
        return in_background("server", self._serving())

    @asynccontextmanager
    async def _serving(self) -> AsyncIterator[str]:
        from perdure_server.server import Settings, serving

        async with serving(Settings(**self._server_options)) as addresses:
            yield addresses.grpc


def _check_clock() -> None:
    """gRPC takes a deadline from Python's clock and compares it with the system's, which SQLite reads too."""
    import sqlite3

    with closing(sqlite3.connect(":memory:")) as connection:
        (system_time,) = connection.execute("select strftime('%s', 'now')").fetchone()
    if time.time() < int(system_time) - _LONGEST_CALL_SECONDS:
        raise InvalidRequest(
            "time.time() gives a time in the past, as under freezegun, time-machine or a mock, so every call of "
            "the server would time out; leave that clock alone, and use Environment(app, start=...)"
        )
