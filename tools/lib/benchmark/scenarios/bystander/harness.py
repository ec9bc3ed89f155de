"""What a load works with: a server on an empty database, and a way to measure a part of the load."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from typing import Any

import psutil

from lib.benchmark.settings import Settings
from lib.benchmark.support import database, resource_usage
from lib.benchmark.support.cpu import cpu_seconds_of
from lib.benchmark.support.deployment import engine_pids
from lib.environment import ROOT
from lib.processes import Process, Server, Worker
from perdure import AsyncClient

MEMORY_CAP_BYTES = 2 * 2**30
TIMEOUT_SECONDS = 180

_CHECK_INTERVAL_SECONDS = 0.25
# The servers count as quiet while they use less than this share of a CPU core. Serving only the bystander's calls
# stays below it.
_QUIET_SHARE = 0.35

Metrics = dict[str, float]


class Harness:
    """Starts the servers and workers of one load.

    The processes end when `stack` closes. `parts` has the metrics of each finished `measuring` block, by its name.
    """

    def __init__(self, settings: Settings, db: str, stack: ExitStack) -> None:
        self.settings, self.db, self.stack = settings, db, stack
        self.parts: dict[str, Metrics] = {}
        self.servers: list[Server] = []
        self._api_key: str | None = None
        self.client = self.add_server()

    @property
    def address(self) -> str:
        return self.servers[0].address

    def add_server(self) -> AsyncClient:
        """Start a server, and return a client of it."""
        server = self.stack.enter_context(Server(self.db))
        _cap_memory(server)
        self.servers.append(server)
        return self._client_of(server)

    def restart_server(self, db: str | None = None) -> None:
        """Start the first server again with empty caches. If given, `db` is a new URL for the same database."""
        server = self.servers[0]
        server.kill()
        server.db = db or server.db
        server.start()
        _cap_memory(server)
        self.client = self._client_of(server)

    async def require_keys(self) -> None:
        self._api_key = (await self.client.keys.create("admin")).key
        self.client = self._client_of(self.servers[0])

    def add_worker(self, *flags: object, spare_handlers: int = 0) -> Worker:
        env = {"SPARE_HANDLERS": str(spare_handlers)}
        worker = Worker(
            "lib.benchmark.scenarios.bystander.handlers:app",
            self.address,
            *flags,
            env=env,
            cwd=ROOT / "tools",
        )
        return self.stack.enter_context(worker)

    def sql(self, statement: str) -> Any:
        return database.execute(self.db, statement)

    def stored_mb(self) -> float:
        return database.stored_bytes(self.db) / 1e6

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await asyncio.sleep(_CHECK_INTERVAL_SECONDS)

    async def until_stages(self, count: int, status: str) -> None:
        """Wait until that many stages have the status. The bystander's stages are not counted."""
        query = f"SELECT count(*) FROM perdure_stages WHERE status = '{status}' AND name != 'never'"
        await self.until(lambda: self.sql(query) >= count)

    @asynccontextmanager
    async def measuring(self, part: str = "") -> AsyncIterator[Metrics]:
        """Measure the block while the bystander, an unrelated caller in `caller.py`, times small calls of its own.

        The load may add its own metrics to the yielded dict. The measurement lasts until the server is quiet, so work
        that goes on after a reply is counted too.
        """
        await self._until_quiet()
        command = (sys.executable, "-m", "lib.benchmark.scenarios.bystander.caller", self.address)
        env = {"PERDURE_API_KEY": self._api_key} if self._api_key else None

        with Process(*command, env=env, cwd=ROOT / "tools") as bystander:
            bystander.wait_for_output("ready")
            metrics: Metrics = {}
            began, cpu_before = time.perf_counter(), self._cpu_seconds()
            yield metrics
            seconds = time.perf_counter() - began
            await self._until_quiet()
            cpu_seconds = self._cpu_seconds() - cpu_before
            bystander.stop()

            metrics |= {
                "worst_wait_seconds": float(bystander.output.split()[-1]),
                "server_peak_mb": max(map(resource_usage.peak_mib, self.servers)) * 2**20 / 1e6,
                "cpu_seconds": cpu_seconds,
                "seconds": seconds,
            }
            self.parts[part] = metrics

    def _client_of(self, server: Server) -> AsyncClient:
        client = AsyncClient(server.address, api_key=self._api_key, timeout=TIMEOUT_SECONDS)
        self.stack.callback(lambda: asyncio.run(client.close()))
        return client

    def _cpu_seconds(self) -> float:
        return cpu_seconds_of(engine_pids(self.settings, *self.servers))

    async def _until_quiet(self) -> None:
        while True:
            before = self._cpu_seconds()
            await asyncio.sleep(_CHECK_INTERVAL_SECONDS)
            if self._cpu_seconds() - before < _CHECK_INTERVAL_SECONDS * _QUIET_SHARE:
                return


def _cap_memory(server: Server) -> None:
    """Limit the server's memory on Linux. Other systems can't limit a process that is already running."""
    if psutil.LINUX:
        psutil.Process(server.pid).rlimit(psutil.RLIMIT_DATA, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))
