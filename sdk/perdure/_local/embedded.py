"""`embedded`: a server and a worker inside the calling process."""

import asyncio
import os
import sys
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, asynccontextmanager, closing
from pathlib import Path
from typing import Any

from perdure._app.app import App
from perdure._client.async_client import AsyncClient
from perdure._client.client import Client
from perdure._definitions.arguments import Duration, seconds
from perdure._shared.errors import InvalidRequest
from perdure._util.background import in_background
from perdure._worker.processes.imports import refuse_to_serve_during_import
from perdure._worker.worker import Worker

# If Python's clock is further than this behind the system's, every gRPC call would time out at once, since no
# call has a longer deadline.
_LONGEST_CALL_SECONDS = 3600


class embedded:
    """Runs a server, and a worker for `app`, in this process for the length of a `with` block.

    The block gets a `Client`. With `async with` it gets an `AsyncClient`, and async handlers run on the block's
    event loop. Runs that are still open at the end of the block go on the next time that `db` is served.

    Only this process can call the server, at `client.address`, unless `listen` gives an address for other processes
    too. If `db` has API keys, `api_key` must be an admin's key. `queues`, `slots` and `drain_seconds` are as
    in `Worker`.

    `http` opens an HTTP port, such as "127.0.0.1:7421", and `public_url` says where others reach it. Without `listen`,
    that port serves only signed addresses and webhooks.

    `blobs` and `encryption_key_file` are as `--blobs` and `--encryption-key-file` of `perdure server`. As there,
    the key file defaults to PERDURE_ENCRYPTION_KEY_FILE.
    """

    _worker_type = Worker

    def __init__(
        self,
        app: App,
        db: str = "sqlite:///perdure.db",
        *,
        listen: str | None = None,
        http: str | None = None,
        public_url: str | None = None,
        api_key: str | None = None,
        blobs: str | os.PathLike[str] | None = None,
        encryption_key_file: str | os.PathLike[str] | None = None,
        lease_seconds: Duration = 30,
        queues: str | Iterable[str] = (),
        slots: int = 100,
        drain_seconds: Duration = 30,
    ) -> None:
        self._app = app
        # Pass explicit values, because PERDURE_API_KEY and PERDURE_TLS describe some other server.
        self._access: dict[str, Any] = {"api_key": api_key or "", "tls": False}
        self._server_options: dict[str, Any] = {
            "db": db,
            "listen": listen or "127.0.0.1:0",
            "lease_seconds": seconds(lease_seconds, "lease_seconds"),
            "private": not listen,
            "http": http,
            "needs_http": True,
            "blobs": None if blobs is None else os.fspath(blobs),
            "encryption_key_file": _key_file(encryption_key_file),
        }
        self._public_url = public_url
        self._worker: Worker | None = None
        self._worker_options: dict[str, Any] = {
            "queues": queues,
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
            # Wait for the drain here, so that the server is still up if a Ctrl-C cuts the drain short.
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
        """Say which handlers the exit is waiting for. This is printed, because a script seldom sets up logging."""
        if self._worker is None or not self._worker._drain_seconds:
            return
        self._worker.stop()
        if running := self._worker._running_handlers():
            sys.stderr.write(
                f"perdure: waiting up to {self._worker._drain_seconds:g} s for {', '.join(map(repr, running))} "
                "to finish. Press Ctrl-C again to stop now; what is unfinished runs again at the next start.\n"
            )

    def _server(self) -> AbstractContextManager[str]:
        """Run the server on its own thread and event loop, so that a blocking handler can't stop it."""
        refuse_to_serve_during_import()
        _check_clock()
        return in_background("server", self._serving())

    @asynccontextmanager
    async def _serving(self) -> AsyncIterator[str]:
        from perdure_server.server import Protection, Settings, serving

        protection = Protection(public_url=self._public_url)
        async with serving(Settings(**self._server_options, protection=protection)) as addresses:
            yield addresses.grpc


def _key_file(given: str | os.PathLike[str] | None) -> Path | None:
    if given == "":
        raise InvalidRequest("encryption_key_file is empty; give a path, or None for no encryption")
    name = given or os.environ.get("PERDURE_ENCRYPTION_KEY_FILE")
    return Path(name) if name else None


def _check_clock() -> None:
    """Raise `InvalidRequest` if a test has set Python's clock far back, which would make every call time out.

    gRPC computes a deadline from Python's clock, and compares it with the system's. SQLite reads the system's
    clock, and no mock reaches it.
    """
    import sqlite3

    with closing(sqlite3.connect(":memory:")) as connection:
        (system_time,) = connection.execute("select strftime('%s', 'now')").fetchone()
    if time.time() < int(system_time) - _LONGEST_CALL_SECONDS:
        raise InvalidRequest(
            "time.time() gives a time in the past, as under freezegun, time-machine or a mock, so every call of "
            "the server would time out; leave that clock alone, and use Environment(app, start=...)"
        )
