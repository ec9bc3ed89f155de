"""Perdure as a user runs it: a server and a worker, with default settings."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lib.benchmark.settings import Settings
from lib.benchmark.support.database import new_database
from lib.environment import ROOT
from lib.processes import Process, Server, Worker, wait_until
from perdure import Client


@dataclass(frozen=True)
class Deployment:
    server: Server
    worker: Worker


@contextmanager
def deploy(
    settings: Settings, *server_flags: object, worker_flags: Sequence[object] = ()
) -> Iterator[Deployment]:
    """Start a server on an empty database, and a worker."""
    with (
        new_database(settings.postgres) as db,
        Server(db, *server_flags) as server,
        with_worker(server, flags=worker_flags) as deployment,
    ):
        yield deployment


@contextmanager
def with_worker(
    server: Server, env: Mapping[str, str] | None = None, flags: Sequence[object] = (), **access: Any
) -> Iterator[Deployment]:
    """Start a worker with the variables in `env`, and wait until it asks for work.

    `access` is the key and the TLS setting that a client of this server needs.
    """
    with Worker("lib.benchmark.handlers:app", server.address, *flags, env=env, cwd=ROOT / "tools") as worker:
        wait_for_worker(server, **access)

        try:
            yield Deployment(server, worker)
        except Exception as error:
            error.add_note(f"The server printed:\n{server.output}\nThe worker printed:\n{worker.output}")
            raise


def engine_pids(settings: Settings, *processes: Process) -> list[int]:
    """Return the ids of the processes whose CPU time is the engine's: these, and PostgreSQL if it is in use."""
    return [each.pid for each in (*processes, settings.postgres) if each]


def wait_for_worker(server: Server, **access: Any) -> None:
    with Client(server.address, **access) as client:
        wait_until(client.workers, "the worker to ask for work")
