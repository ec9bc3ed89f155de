"""The processes under test, with a proxy on every connection between them."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from lib.chaos.ledger import PATH_VARIABLE
from lib.chaos.proxy_process import ProxyProcess
from lib.environment import ROOT
from lib.nginx import Nginx, default_nginx
from lib.postgres import Postgres, standby_of, throwaway_postgres
from lib.processes import Process, Server, Worker
from lib.proxy import Proxy

LEASE_SECONDS = 3
DATABASE = "perdure"

_WORKERS = 3
# A worker counts as talking to a server if it sent that server a request within this time.
_RECENT_SECONDS = 1
_RESTART_SECONDS = 60


class Loss(NamedTuple):
    """One restore or failover. What was committed between `since` and `until` may be lost, and nothing else."""

    since: float
    until: float


@dataclass(eq=False)
class Node:
    """A process that faults can be injected into."""

    name: str
    process: Process
    # The folder of the log file that collects the process's output across restarts.
    folder: Path
    # For a worker, the proxy to each server, in the order of the servers.
    links: Sequence[Proxy] = ()
    # True while a fault has the process killed or frozen, or while the process is starting again.
    is_down: bool = False
    crashes: list[str] = field(default_factory=list)

    def restart(self) -> None:
        """Start the process again, and keep trying as a supervisor would.

        A server exits if it can't reach its database when it starts.
        """
        deadline = time.monotonic() + _RESTART_SECONDS
        while True:
            try:
                return self.process.start()
            except RuntimeError:
                self.process.kill()
                self.collect_output(may_have_ended=True)
                if time.monotonic() > deadline:
                    raise

    def collect_output(self, *, may_have_ended: bool = False) -> None:
        """Append the process's output to its log file, and record a traceback or an unexpected exit in `crashes`.

        Call this exactly once before each restart, because a restart discards the output.
        """
        output = self.process.output
        with (self.folder / f"{self.name.replace(' ', '-')}.log").open("a") as log:
            log.write(output)

        if not self.process.alive and not may_have_ended:
            self.crashes.append(f"{self.name} ended by itself:\n{output[-2000:]}")
        elif (place := output.find("Traceback")) >= 0:
            self.crashes.append(f"{self.name} logged a traceback:\n{output[max(place - 200, 0) :][:6000]}")


class Deployment:
    """Starts the database, the servers, the workers and the proxies. They all end when `stack` closes."""

    def __init__(
        self, db: str, folder: Path, stack: ExitStack, *, nginx: bool = False, loses_data: bool = False
    ) -> None:
        self._stack = stack
        self._folder = folder
        self.ledger = folder / "ledger"
        self.ledger.touch()

        self.loses_data = loses_data
        self.losses: list[Loss] = []
        self.sqlite_file = folder / "perdure.db"
        self.database: Node | None = None
        self.standby: Postgres | None = None
        self.database_links: dict[Node, ProxyProcess] = {}
        if db == "sqlite":
            self.servers = [self._server(1, f"sqlite:///{self.sqlite_file}")]
        else:
            postgres = stack.enter_context(throwaway_postgres())
            postgres.execute(f"CREATE DATABASE {DATABASE}")
            self.database = Node("PostgreSQL", postgres, folder)
            if loses_data:
                self.standby = stack.enter_context(standby_of(postgres))
            self.servers = []
            for number in (1, 2):
                proxy = stack.enter_context(ProxyProcess(postgres.address))
                self.servers.append(self._server(number, f"postgresql://postgres@{proxy.address}/{DATABASE}"))
                self.database_links[self.servers[-1]] = proxy

        # Each server has an nginx of its own, so that it is known which server a worker depends on.
        self.nginx_of = {server: self._nginx(server) for server in self.servers if nginx}
        self.callers_links = self._links_to_servers()
        self.workers = [self._worker(number + 1) for number in range(_WORKERS)]

    def links_to(self, server: Node) -> list[Proxy]:
        index = self.servers.index(server)
        return [self.callers_links[index], *(worker.links[index] for worker in self.workers)]

    def workers_depending_on(self, node: Node) -> list[Node]:
        """Return the workers whose work depends on this node at the moment."""
        return [
            worker
            for worker in self.workers
            if (server := self._server_of(worker))
            and node in (worker, server, self.nginx_of.get(server), self.database)
        ]

    def crashes(self) -> list[str]:
        nodes = [*self.servers, *self.nginx_of.values(), *self.workers]
        for node in nodes:
            node.collect_output()
        return [crash for node in nodes for crash in node.crashes]

    def _server_of(self, worker: Node) -> Node | None:
        """Return the server that the worker is talking to, or None."""
        link, server = max(
            zip(worker.links, self.servers, strict=True), key=lambda way: way[0].last_request_at
        )
        is_recent = time.monotonic() - link.last_request_at < _RECENT_SECONDS
        return server if is_recent and not (link.is_silent or worker.is_down or server.is_down) else None

    def _server(self, number: int, url: str) -> Node:
        server = self._stack.enter_context(Server(url, "--lease-seconds", LEASE_SECONDS))
        return Node(f"server {number}", server, self._folder)

    def _nginx(self, server: Node) -> Node:
        nginx = self._stack.enter_context(default_nginx(_address_of(server)))
        return Node(f"nginx of {server.name}", nginx, self._folder)

    def _worker(self, number: int) -> Node:
        links = self._links_to_servers()
        env = {PATH_VARIABLE: str(self.ledger)}
        worker = Worker("lib.chaos.bank.accounts:app", addresses(links), env=env, cwd=ROOT / "tools")
        return Node(f"worker {number}", self._stack.enter_context(worker), self._folder, links)

    def _links_to_servers(self) -> list[Proxy]:
        targets = [self.nginx_of.get(server, server) for server in self.servers]
        return [self._stack.enter_context(Proxy(_address_of(target))) for target in targets]


def _address_of(node: Node) -> str:
    assert isinstance(node.process, Server | Nginx)
    return node.process.address


def addresses(links: Sequence[Proxy]) -> str:
    return ",".join(link.address for link in links)
