"""Perdure as a user runs it: a server and a worker, with default settings, on an empty database."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from _environment import ROOT
from _processes import Server, Worker, wait_until
from benchmark.settings import Settings
from perdure import Client


@dataclass(frozen=True)
class Deployment:
    server: Server
    worker: Worker


@contextmanager
def deploy(settings: Settings) -> Iterator[Deployment]:
    with tempfile.TemporaryDirectory(prefix="perdure-bench-") as folder:
        db = settings.postgres.new_database() if settings.postgres else f"sqlite:///{folder}/perdure.db"

        with (
            Server(db) as server,
            Worker("benchmark.handlers:app", server.address, cwd=ROOT / "tools") as worker,
        ):
            with Client(server.address) as client:
                wait_until(client.workers, "the worker to ask for work")

            try:
                yield Deployment(server, worker)
            except Exception as error:
                error.add_note(f"The server printed:\n{server.output}\nThe worker printed:\n{worker.output}")
                raise
