"""Records what the first release stores, with that release's own code. It needs to run only to add a case.

git worktree add /tmp/release 47ef71d
PYTHONPATH=/tmp/release/sdk:/tmp/release/server:tools python -m tests.compat.record /tmp/release
"""

import sys
import tempfile
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import perdure
import perdure_server
from lib.postgres import throwaway_postgres
from perdure import Breaker, Client, Policy, Rate, Retry

# ruff: noqa: E402
# tests/support/raw.py imports this module, which the release lacks. The release's server asks for no secret.
sys.modules["perdure._shared.private_servers"] = SimpleNamespace(metadata_for=lambda address: ())

from tests.compat import receipts, sessions, stored
from tests.compat.app import FIRST_DEPLOY, HOUR, SECOND_DEPLOY, app, world
from tests.compat.cases import AS_RELEASED, CASES
from tests.compat.sessions import BEGAN, UPGRADED, Session, finish, plain

POLICIES = [
    Policy("one at a time", pipeline="one at a time", concurrency=1, timeout=HOUR),
    Policy("hourly", labels={"customer": "ada"}, rate=Rate(1, per=HOUR), per_label="customer"),
    Policy("broken", pipeline="broken", breaker=Breaker(2, cooldown=HOUR), retry=Retry(9, jitter=False)),
]


def deploy(session, *, second):
    for name, case in CASES.items():
        if case.starts_in_second_deploy == second:
            session.client.start(case.work, case.input, idempotency_key=name, **case.options)
    session.env.advance()
    for name, case in CASES.items():
        session.act(name, case.second_deploy if second else case.first_deploy)


def fill(db):
    """Bring every case to its state at the upgrade.

    Return the effects, leases, receipts and keys that the tests need.
    """
    world.partner_is_down, world.effects = True, []

    with Session(db, BEGAN, app, overrides=FIRST_DEPLOY) as session:
        for policy in POLICIES:
            session.client.policies.put(policy)
        session.put_schedules()
        session.client.schedules.pause("paused")
        session.client.schedules.backfill("nightly", BEGAN - timedelta(days=3), BEGAN)
        session.client.log("deployed", "WARNING", {"version": "1"})
        deploy(session, second=False)
        session.env.advance(60)
        now = session.env.now

    with Session(db, now) as session:
        for name, case in CASES.items():
            session.act(name, case.between_deploys)
        session.env.advance(UPGRADED - now)

    with Session(db, UPGRADED, app, overrides=SECOND_DEPLOY) as session:
        deploy(session, second=True)

    with Session(db, UPGRADED) as session:
        for name, case in CASES.items():
            session.act(name, case.last)
        known = {"effects": session.take_effects(), "leases": session.leases}
        known["receipts"] = receipts.make_calls(session.raw, receipts.prepare(session.raw))

        admin = session.client.keys.create("admin", name="operations")
        with Client(session.client.address, api_key=admin.key) as client:
            viewer, revoked = client.keys.create("viewer"), client.keys.create("operator", name="left")
            client.keys.revoke(revoked.id)
            known["api_key_views"] = plain(client.keys.list())
        known["api_keys"] = {"admin": admin.key, "viewer": viewer.key, "revoked": revoked.key}
    return known


def record(new_db):
    db = new_db()
    known = fill(db)
    stored.save(db)

    with Session(stored.restore(new_db()), UPGRADED) as session:
        known["views"] = session.views()
        histories = {name: session.client.find_run(name).history() for name in CASES}
    known["histories"] = {name: history for name, history in histories.items() if history["workflows"]}
    known["finished"] = finish(stored.restore(new_db()), known["leases"])
    stored.write(stored.kind_of(db), known)

    for name, case in CASES.items():
        status, result = known["finished"]["endings"][name]
        if status != case.status or case.result not in (result, AS_RELEASED):
            sys.stderr.write(f"The release ends {name!r} as {status}, with {result!r}.\n")


def main(release):
    for package in (perdure, perdure_server):
        if not Path(package.__file__).is_relative_to(release):
            sys.exit(f"{package.__name__} comes from {package.__file__}; put the release on PYTHONPATH")

    sessions.HAS_WORK_FOR = "perdure_server.store.reads.has_work_for"
    stored.FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        record(lambda: f"sqlite:///{tempfile.mkdtemp(dir=folder)}/perdure.db")
    with throwaway_postgres() as postgres:
        record(postgres.new_database)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
