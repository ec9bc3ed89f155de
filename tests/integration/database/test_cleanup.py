"""A transaction's marker is deleted once it can't be needed, and never before."""

import shutil
import threading
from uuid import uuid4

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import Connection

import perdure
from lib.processes import Server, wait_until
from perdure import App, Client, Context, Pipeline, Worker, workflow
from perdure._util.background import in_background
from perdure.testing import Environment
from tests.support.calls import Caller, admin_key
from tests.support.cluster import execute
from tests.support.shop_database import Shop, add, sync_engine

KEEP = 0.1


def recording(app, engine, **options):
    @app.transaction(engine, **{"keep": KEEP, **options})
    def record(text: str, db: Connection) -> int:
        return db.scalar(add(text))

    return record


def marked_runs(shop):
    return sorted(run_id for (run_id,) in execute(shop.url, "SELECT run_id FROM perdure_transactions"))


def sweep(client, shop):
    """Return once a newer marker has been deleted, which shows that every older one has been considered."""
    run = client.start("record", "probe")
    run.result(60)
    wait_until(lambda: run.id not in marked_runs(shop), "the marker to be deleted")


def test_a_marker_stays_while_a_rerun_could_need_it(cluster, shop, lose_reports):
    lose_reports(cluster.app, count=2)
    record = recording(cluster.app, shop.engine)
    failed = cluster.start(record, "failed")
    failed.wait(60)
    completed = cluster.start(Pipeline("p").stage("record", record, "ignored", continue_on_failure=True))
    completed.wait(60)

    sweep(cluster.client, shop)
    assert marked_runs(shop) == sorted([failed.id, completed.id])

    failed.rerun()
    assert failed.result(60) == 1
    completed.delete()
    wait_until(lambda: not marked_runs(shop), "the markers to be deleted")
    assert shop.entries() == ["failed", "ignored", "probe"]


def test_a_spent_marker_stays_for_its_time_to_keep_and_is_not_looked_at_meanwhile(shop):
    app, statements = App(), []
    recording(app, shop.engine, keep=3600)
    # This handler only makes the worker sweep often.
    recording(app, shop.engine, name="hurry")
    sa.event.listen(shop.engine, "before_cursor_execute", lambda *args: statements.append(args[2]))

    with Environment(app) as env:
        run = env.client.start("record", "sale")
        run.result(60)
        env.advance(60)
        wait_until(
            lambda: execute(shop.url, "SELECT 1 FROM perdure_transactions WHERE spent_at > 0"), "a sweep"
        )

        env.advance(3599)
        statements.clear()
        wait_until(lambda: len(statements) >= 6, "more sweeps")
        assert ({each.split()[0] for each in statements}, marked_runs(shop)) == ({"SELECT"}, [run.id])
        env.advance(1)
        wait_until(lambda: not marked_runs(shop), "the marker to be deleted")


def test_the_markers_of_a_run_that_stays_open_are_deleted(cluster, shop, lose_reports):
    lose_reports(cluster.app)
    record = recording(cluster.app, shop.engine)

    @cluster.app.workflow
    async def endless(round: int) -> None:
        await record(f"round {round}")
        await workflow.wait_for_signal("next")
        workflow.continue_as_new(round + 1)

    run = cluster.start(endless, 1)
    assert run.wait(60).status == "FAILED"
    run.rerun("endless")
    wait_until(lambda: not marked_runs(shop), "the marker of a replaced step to be deleted")

    run.signal("next")
    wait_until(lambda: len(shop.entries()) == 2 and not marked_runs(shop), "the next marker to be deleted")
    assert (run.view().status, shop.entries()) == ("RUNNING", ["round 1", "round 2"])


def test_an_attempt_that_begins_after_its_marker_was_deleted_writes_nothing(shop, tmp_path):
    """The run goes on in a copy of the server's database, so nothing tells the first attempt that it is replaced."""
    zombie, healthy = App(), App()
    leased, wake, ended = threading.Event(), threading.Event(), threading.Event()
    # With a long time to keep, this worker seldom sweeps. Its server would say that the marker is still needed.
    recording(zombie, shop.engine, keep=3600)
    recording(healthy, shop.engine)

    @zombie.middleware
    def oversleep(ctx: Context, call_next):
        leased.set()
        wake.wait(60)
        try:
            return call_next()
        finally:
            ended.set()

    first, second = tmp_path / "first.db", tmp_path / "second.db"
    with perdure.embedded(zombie, f"sqlite:///{first}", lease_seconds=600, drain_seconds=0) as client:
        run_id = client.start("record", "sale").id
        assert leased.wait(60)
        execute(f"sqlite:///{first}", f"VACUUM INTO '{second}'")

        with perdure.embedded(healthy, f"sqlite:///{second}") as other:
            other.get_run(run_id).rerun("record")
            assert other.get_run(run_id).result(60) == 1
            wait_until(lambda: not marked_runs(shop), "the marker to be deleted")
        wake.set()
        assert ended.wait(60)
    assert shop.entries() == ["sale"]


def test_a_restore_of_perdures_database_repeats_no_write(shop, tmp_path):
    app, texts = App(), iter(["before", "after"])
    record = recording(app, shop.engine, keep=3600)

    @app.handler
    def choose() -> str:
        return next(texts)

    @app.workflow
    async def sell() -> int:
        return await record(await choose())

    live, backup = tmp_path / "live", tmp_path / "backup"
    live.mkdir()
    with perdure.embedded(App(), f"sqlite:///{live}/perdure.db") as client:
        run_id = client.start("sell").id
    shutil.copytree(live, backup)

    for folder in (live, backup):
        with perdure.embedded(app, f"sqlite:///{folder}/perdure.db") as client:
            assert client.get_run(run_id).result(60) == 1
    assert (next(texts, None), shop.entries()) == (None, ["before"])


@pytest.mark.slow
def test_applications_and_servers_that_share_a_database_keep_to_their_own_rows(
    tmp_path, lose_reports, last_cleanups
):
    shop, db = Shop(f"sqlite:///{tmp_path}/shop.db"), f"sqlite:///{tmp_path}/perdure.db"
    apps = {name: App() for name in ("billing", "shipping")}
    outboxes = {name: app.outbox(shop.engine, name=name) for name, app in apps.items()}
    for app in (*apps.values(), elsewhere := App()):
        recording(app, shop.engine)
    lose_reports(apps["billing"])
    server = last_cleanups.enter_context(Server(db))
    with Caller(server.address) as anyone:
        keys = {"billing": anyone("CreateKey", role="ROLE_ADMIN", app="billing").key}
    keys["shipping"] = admin_key(db, "shipping")
    clients = {name: last_cleanups.enter_context(Client(server.address, api_key=keys[name])) for name in apps}

    # Each worker has only a worker's key.
    for name, app in apps.items():
        worker = Worker(app, server.address, api_key=clients[name].keys.create("worker").key)
        last_cleanups.enter_context(in_background("worker", worker))
    with shop.engine.begin() as connection:
        key = outboxes["billing"].start(connection, "record", "bill")
    run = wait_until(lambda: clients["billing"].find_run(key), "the row to be relayed")
    assert run.wait(60).status == "FAILED"

    with shop.engine.begin() as connection:
        for name in (key, run.id):
            outboxes["shipping"].signal(connection, name, "hello")
    sweep(clients["shipping"], shop)
    wait_until(lambda: len(outboxes["shipping"].refused()) == 2, "the signals to be refused")
    assert {type(row.error) for row in outboxes["shipping"].refused()} == {perdure.NotFound}
    assert outboxes["billing"].refused() == []
    with perdure.embedded(elsewhere, f"sqlite:///{tmp_path}/other.db") as client:
        sweep(client, shop)
    assert (marked_runs(shop), clients["shipping"].find_run(key)) == ([run.id], None)


def test_workers_that_start_together_create_the_tables_once(cluster, shop, caplog):
    cluster.app.outbox(shop.engine)
    record = recording(cluster.app, shop.engine)
    runs = [cluster.client.start(record, str(number)) for number in range(8)]
    starters = [threading.Thread(target=cluster.serve, kwargs={"slots": 2}) for _ in range(4)]
    for action in ("start", "join"):
        for each in starters:
            getattr(each, action)()

    assert sorted(run.result(60) for run in runs) == list(range(1, 9))
    assert [each.message for each in caplog.records if each.levelname == "WARNING"] == []


def test_the_tables_can_be_left_to_migrations(cluster, shop):
    record = recording(cluster.app, shop.engine, create_tables=False)
    run = cluster.start(record, "sale")
    assert "perdure_transactions" in run.wait(60).error.message

    perdure.define_tables(metadata := sa.MetaData())
    metadata.create_all(shop.engine)
    run.rerun()
    assert run.result(60) == 1

    with shop.engine.connect() as db:
        differences = compare_metadata(MigrationContext.configure(db), metadata)
    assert [(change, table.name) for change, table in differences] == [("remove_table", "entries")]


@pytest.mark.slow
def test_a_role_that_cannot_create_tables_is_told_what_to_do(postgres, tmp_path, last_cleanups):
    shop, role, app = Shop(postgres.new_database()), f"role_{uuid4().hex}", App()
    last_cleanups.callback(shop.engine.dispose)
    execute(shop.url, f"CREATE ROLE {role}; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    engine = sync_engine(shop.url, connect_args={"options": f"-c role={role}"}, poolclass=sa.NullPool)
    record, outbox = recording(app, engine), app.outbox(engine)

    with Environment(app) as env:
        assert "perdure.define_tables" in env.client.start(record, "sale").wait(60).error.message

        perdure.define_tables(metadata := sa.MetaData())
        metadata.create_all(shop.engine)
        execute(shop.url, f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}")
        execute(shop.url, f"GRANT USAGE ON entries_id_seq TO {role}")
        with engine.begin() as db:
            key = outbox.start(db, record, "sale")
        env.advance()
        assert env.client.find_run(key).result(60) == 1
