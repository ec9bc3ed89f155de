"""Drives a database through the cases. The tests use this with today's code, and record.py with the release's."""

import dataclasses
import json
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from unittest import mock

from perdure import App, Pipeline, RunCancelled, RunFailed
from perdure.testing import Environment
from perdure.v1 import worker_service_pb2 as wire
from tests.compat.app import DAY, app, report, world
from tests.compat.cases import CASES
from tests.support.raw import Raw

BEGAN = datetime(2030, 1, 1, tzinfo=UTC)
UPGRADED = BEGAN + timedelta(seconds=100)
# Runs that a schedule or a workflow started belong to no case, and are grouped under this name.
OTHERS = "others"
# The app does not serve these handlers. The session leases their stages itself, as another worker would.
REMOTE = [
    "remote",
    "remote-lost",
    "remote-live",
    "remote-gone",
    "remote-held",
    "remote-stopping",
    "remote-receipts",
]
# The query by which the virtual clock asks whether any attempt is running. record.py sets the release's path here.
HAS_WORK_FOR = "perdure_server.store.queries.work_reads.has_work_for"

SCHEDULES = {
    "nightly": {"cron": "30 2 * * *", "timezone": "Europe/Berlin", "labels": {"team": "reports"}},
    "skipping": {"every": 30},
    "queueing": {"every": 30, "overlap": "queue", "catch_up": "all"},
    "paused": {"every": 30},
    "once": {"at": UPGRADED + timedelta(seconds=90)},
}


class Session(ExitStack):
    """A server on `db` and a virtual clock, with a worker for `served`. `leases` holds lease tokens by handler."""

    def __init__(self, db, start, served=None, *, overrides=None, leases=None):
        super().__init__()
        if served is None:
            # The virtual clock stands still during any attempt, so a lease could otherwise never expire.
            self.enter_context(mock.patch(HAS_WORK_FOR, return_value=False))
        self.env = self.enter_context(Environment(served or App(), start=start, db=db, overrides=overrides))
        self.client = self.env.client
        self.raw = Raw(self.client.address)
        self.callback(self.raw.close)
        self.leases = {} if leases is None else leases

    def act(self, name, actions):
        for action in actions:
            action(self, self.client.find_run(name))
            self.env.advance()

    def put_schedules(self):
        for name, timing in SCHEDULES.items():
            self.client.schedules.put(
                name, Pipeline(name).stage("report", report, name).sleep("rest", 50), **timing
            )

    def lease(self, handler, **offer):
        (task,) = self.raw.lease_all(handler, max_tasks=1, **offer)
        self.raw.heartbeat(task)
        self.leases[handler] = {"lease_token": task.lease_token, "input_json": task.input_json}
        if not offer:
            world.note(task, json.loads(task.input_json), done=False)

    def finish_lease(self, handler):
        task = wire.Task(**self.leases[handler])
        (renewal,) = self.raw.heartbeat(task)
        assert renewal.lease_seconds > 0
        assert self.raw.succeed(task, json.loads(task.input_json)) == "ACCEPTED"

    def serve_remote_handlers(self):
        for handler in REMOTE:
            for task in self.raw.lease_all(handler):
                world.note(task, what := json.loads(task.input_json))
                self.raw.succeed(task, what)

    def runs(self):
        return [self.client.get_run(each.id) for each in self.client.runs()]

    def ticks(self):
        return {name: plain(self.client.schedules.ticks(name)) for name in SCHEDULES}

    def views(self):
        """Return everything that a client can read from the server."""
        client = self.client
        return plain(
            {
                "list": client.runs(),
                "runs": {run.id: {"view": run.view(), "logs": run.logs()} for run in self.runs()},
                "logs": client.logs(),
                "policies": client.policies.list(),
                "schedules": client.schedules.list(),
                "upcoming": {name: client.schedules.upcoming(name, 3) for name in SCHEDULES},
                "ticks": self.ticks(),
            }
        )

    def take_effects(self):
        """The effects since this was last called, each with the name of its case."""
        cases = {run.id: run.idempotency_key or OTHERS for run in self.client.runs()}
        effects, world.effects = world.effects, []
        return [each | {"case": cases[each["run"]]} for each in effects]


def finish(db, leases):
    """Finish all the open work. An action that fails becomes its case's ending, and the other cases go on."""
    world.partner_is_down, world.effects = False, []
    errors = {}

    def act(session, phase):
        for name, case in CASES.items():
            try:
                session.act(name, getattr(case, phase))
            except Exception as error:
                errors[name] = ["an action failed", repr(error)]

    # This first session has no worker, so that the abandoned leases expire before any worker connects.
    with Session(db, UPGRADED, leases=leases) as session:
        act(session, "first")
        session.env.advance(40)
        now = session.env.now

    with Session(db, now, app) as session:
        session.env.advance()
        act(session, "after")
        session.env.advance(60)
        ticks = session.ticks()
        for name in SCHEDULES:
            session.client.schedules.delete(name)

        for _ in range(2):
            session.serve_remote_handlers()
            session.env.advance(DAY)

        runs = {name: session.client.find_run(name) for name in CASES}
        return {
            "endings": {name: ending(run) for name, run in runs.items()} | errors,
            "open": [run.name for run in session.client.runs() if not run.is_terminal],
            "effects": session.take_effects(),
            "ticks": ticks,
            "secrets": plain([[runs[name].view(), runs[name].logs()] for name in ("secrets", "values")]),
            "log": [line.message for line in runs["values"].logs()],
        }


def ending(run):
    try:
        return ["COMPLETED", run.result(0)]
    except RunFailed as failed:
        return ["FAILED", failed.code]
    except RunCancelled:
        return ["CANCELLED", None]
    except TimeoutError:
        return ["still open", run.view().waiting_on]


def plain(value):
    """The value as JSON would give it back."""

    def convert(each):
        return vars(each) if dataclasses.is_dataclass(each) else str(each)

    return json.loads(json.dumps(value, default=convert))
