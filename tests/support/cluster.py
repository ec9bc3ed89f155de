"""A server, with the clients and workers that a test puts around it."""

import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import sqlalchemy as sa

from lib import processes
from lib.processes import PERDURE, wait_until
from perdure import App, Client, Conflict, RunStatus, Worker
from perdure._util.background import in_background
from tests.support.raw import Raw

ROOT = Path(__file__).parents[2]

# These marks run a test on one database, instead of on both.
on_sqlite = pytest.mark.parametrize("new_db", ["sqlite"], indirect=True)
on_postgresql = pytest.mark.parametrize("new_db", ["postgresql"], indirect=True)


class Cluster(ExitStack):
    def __init__(self, server, folder):
        super().__init__()
        self.server = server
        self.address = server.address
        self.folder = folder
        self.app = App()
        self.handler = self.app.handler
        self.client = self.enter_context(Client(self.address))
        self.raw = Raw(self.address)
        self.callback(self.raw.close)
        self._serving = False

    def serve(self, app=None, **options):
        """Run a worker in this process."""
        self._serving = True
        worker = Worker(app or self.app, self.address, **{"drain_seconds": 0, **options})
        return self.enter_context(in_background("worker", worker))

    def start(self, *args, **options):
        """Start a run, with a worker for the handlers registered so far."""
        if self.app.handlers and not self._serving:
            self.serve()
        return self.client.start(*args, **options)

    def finish(self, *args, **options):
        return self.start(*args, **options).wait(60)

    def worker_process(self, *flags, address=None):
        """`perdure worker` for the handlers of tests/support/ledger_app.py."""
        env = {"LEDGER": str(self.folder / "ledger")}
        target = "tests.support.ledger_app:app"
        return self.enter_context(
            processes.Worker(target, address or self.address, *flags, env=env, cwd=ROOT)
        )

    def ledger(self):
        """Return the lines that the handlers of ledger_app.py wrote, each as an event, a run id, a stage and an
        attempt.
        """
        path = self.folder / "ledger"
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    def cli(self, *words):
        return perdure(*words, "--address", self.address)

    def cancel_open_runs(self):
        for run in self.client.runs(status=[status for status in RunStatus if not status.is_terminal]):
            with suppress(Conflict):
                self.client.get_run(run.id).cancel(force=True)


def perdure(*words, **options):
    return subprocess.run([*PERDURE, *map(str, words)], capture_output=True, text=True, timeout=60, **options)


def execute(db, statement):
    """Run SQL directly on the server's database, and return the rows if there are any."""
    engine = sa.create_engine(db.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool)
    with engine.begin() as connection:
        result = connection.exec_driver_sql(statement)
        return result.all() if result.returns_rows else None


def statuses(view):
    return {name: stage.status for name, stage in view.stages.items()}


def outcomes(stage):
    return [attempt.outcome for attempt in stage.attempts]


def stage_when(run, name, condition):
    """Wait for a stage to have this status, or to meet this condition, and return its view."""

    def met():
        stage = run.view().stages.get(name)
        return (
            stage
            if stage and (condition(stage) if callable(condition) else stage.status == condition)
            else None
        )

    return wait_until(met, f"stage {name!r} to meet {condition}")


def check_while_stalled(run, name, check, stall=lambda: None):
    """Call `check`, which asserts what a stalled workflow looks like, during one stall of this stage.

    A stall ends after a growing delay, when the workflow is offered to the workers again. A check that failed across
    that moment is repeated in the next stall. If no worker would cause that stall, `stall` must.
    """

    def has_passed():
        stall()
        before = run.view()
        if before.stages[name].status != "STALLED":
            return False
        try:
            check()
        except Exception:
            if run.view().version == before.version:
                raise
            return False
        return True

    wait_until(has_passed, f"stage {name!r} to stay stalled during a check")
