"""Restores and failovers, after which the database holds less than its servers and workers remember."""

import asyncio
import urllib.error
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import pytest

from lib.postgres import pgbouncer, standby_of, throwaway_postgres
from lib.processes import Server, wait_until
from lib.proxy import Proxy
from perdure import App, Client, Pipeline, Unauthorized, workflow
from perdure_server.cli.commands.database_keys import DatabaseKeys
from perdure_server.store.backends import backups
from tests.support.cluster import Cluster, execute, perdure, stage_when
from tests.support.raw import outputs, refused, stage

WIDTH = 40
app = App()


@app.workflow
async def vote() -> list[str]:
    decision, close = (asyncio.ensure_future(workflow.wait_for_signal(name, str)) for name in ("d", "c"))
    workflow.values["decision"] = await decision
    return [await decision, await close]


def decide(run, decision):
    run.signal("d", decision)
    wait_until(lambda: run.view().values.get("decision"), "the workflow to read the decision")


def is_ready(server):
    try:
        return urllib.request.urlopen(f"{server.url}/readyz").status == 200
    except urllib.error.HTTPError:
        return False


class Pair(ExitStack):
    """A PostgreSQL primary and its standby, behind one address that leads to either."""

    def __enter__(self):
        self.primary = self.enter_context(throwaway_postgres())
        self.standby = self.enter_context(standby_of(self.primary))
        self.name = self.enter_context(Proxy(self.primary.address))
        self.port = int(self.name.address.rpartition(":")[2])
        self.url = f"postgresql://postgres@{self.name.address}/postgres"
        return self

    def fall_behind(self):
        self.standby.catch_up_with(self.primary)
        self.standby.stop_replicating()

    def fail_over(self):
        self.standby.promote()
        self.name.switch_to(self.standby.address)
        self.primary.kill()


@pytest.fixture
def pair(needs_postgres):
    with Pair() as made:
        yield made


@pytest.fixture
def cluster_on(tmp_path):
    with ExitStack() as stack:
        yield lambda db: stack.enter_context(Cluster(stack.enter_context(Server(db)), tmp_path))


def test_a_workers_cached_workflow_does_not_outlive_a_restore(cluster_on, tmp_path):
    cluster = cluster_on(db := f"sqlite:///{tmp_path}/live.db")
    cluster.serve(app)
    run = cluster.client.start(vote)
    stage_when(run, "vote", "SUSPENDED")
    assert perdure("db", "backup", tmp_path / "backup", "--db", db).returncode == 0
    decide(run, "APPROVE")

    cluster.server.kill()
    for file in Path(tmp_path).glob("live.db*"):
        file.unlink()
    assert perdure("db", "restore", tmp_path / "backup", "--db", db).returncode == 0
    cluster.server.start()

    run.signal("d", "REJECT")
    run.signal("c", "done")
    assert run.result(30) == ["REJECT", "done"]


def test_an_attempt_that_is_made_again_after_a_restore_has_an_id_of_its_own(cluster_on, tmp_path):
    cluster = cluster_on(db := f"sqlite:///{tmp_path}/live.db")
    run = cluster.start("h")
    backups.back_up(db, tmp_path / "backup")
    lost = cluster.raw.lease()

    cluster.server.kill()
    for file in Path(tmp_path).glob("live.db*"):
        file.unlink()
    backups.restore(tmp_path / "backup", db)
    cluster.server.start()

    def shown():
        return [each.execution_id for stage in run.view().stages.values() for each in stage.attempts]

    assert shown() == []
    task = cluster.raw.lease()
    assert task.attempt == lost.attempt
    assert task.execution_id != lost.execution_id
    assert task.execution_id.rpartition(".")[2] not in task.lease_token
    assert shown() == [task.execution_id]
    cluster.raw.succeed(task, "kept")
    assert shown() == [task.execution_id]


def test_a_workers_cached_workflow_does_not_outlive_a_failover(pair, cluster_on):
    cluster = cluster_on(pair.url)
    cluster.serve(app)
    run = cluster.client.start(vote)
    stage_when(run, "vote", "SUSPENDED")
    pair.fall_behind()
    decide(run, "APPROVE")
    pair.fail_over()

    run.signal("d", "REJECT")
    run.signal("c", "done")
    assert run.result(30) == ["REJECT", "done"]


@pytest.mark.parametrize("pooled", [False, True])
def test_a_run_goes_on_from_what_a_standby_that_was_behind_holds(pair, cluster_on, pooled):
    with ExitStack() as stack:
        port = stack.enter_context(pgbouncer(pair, "transaction")) if pooled else pair.port
        cluster = cluster_on(f"postgresql://postgres@127.0.0.1:{port}/postgres")
        pipeline = Pipeline("p")
        for number in range(WIDTH):
            pipeline.stage(f"s{number}", "h", depends_on=[])
        run = cluster.start(pipeline.stage("total", "total"))
        pair.fall_behind()
        lost = cluster.raw.lease_all()
        for task in lost:
            cluster.raw.succeed(task, "lost")
        pair.fail_over()

        for _ in range(WIDTH):
            task = wait_until(lambda: try_to_lease(cluster), "a stage to be offered again")
            assert cluster.raw.succeed(task, "kept") == "ACCEPTED"
            assert task.execution_id not in {each.execution_id for each in lost}
        total = cluster.raw.lease("total")
        assert list(outputs(total).values()) == ["kept"] * WIDTH
        cluster.raw.succeed(total, "done")
        assert run.result(30) == "done"


def test_a_key_stays_revoked_through_a_failover_that_loses_its_revocation(pair):
    kept, leaked = (DatabaseKeys(pair.url).create("admin") for _ in range(2))
    with Server(pair.url) as server:
        pair.fall_behind()
        # The key is revoked in the database, and the server gets no call before the failover loses the revocation.
        DatabaseKeys(pair.url).revoke(leaked.id)
        (_, revoked) = DatabaseKeys(pair.url).list()
        pair.fail_over()

        with (
            Client(server.address, api_key=leaked.key) as client,
            pytest.raises(Unauthorized, match="revoked"),
        ):
            client.keys.list()
        server.wait_for_output(f"the key {leaked.id} of 'default' was revoked; it has been revoked again")
        with Client(server.address, api_key=kept.key) as client:
            assert [key.revoked_at for key in client.keys.list()] == [None, revoked.revoked_at]


def test_a_key_stays_revoked_through_a_restore_that_first_empties_the_table(postgres):
    keys = DatabaseKeys(db := postgres.new_database())
    leaked = keys.create("admin")
    execute(db, "CREATE TABLE backup AS SELECT * FROM perdure_keys")
    keys.revoke(leaked.id)

    with Server(db) as server, Client(server.address, api_key=leaked.key) as client:

        def refusal():
            with pytest.raises(Unauthorized) as caught:
                client.keys.list()
            return str(caught.value)

        execute(db, "DELETE FROM perdure_keys")
        wait_until(lambda: "lost all its keys" in refusal(), "the server to read the empty table")
        execute(db, "INSERT INTO perdure_keys SELECT * FROM backup")
        wait_until(lambda: "revoked" in refusal(), "the server to read the restored table")
        wait_until(lambda: keys.list()[0].revoked_at, "the key to be revoked again")


def try_to_lease(cluster):
    return next(iter(cluster.raw.lease_all(wait=1, max_tasks=1)), None)


def test_a_demoted_primary_is_an_outage_until_the_name_leads_to_the_new_one(pair, cluster_on):
    cluster = cluster_on(pair.url)
    run = cluster.start("h")
    task = cluster.raw.lease()
    pair.standby.catch_up_with(pair.primary)

    pair.primary.demote()
    wait_until(lambda: not is_ready(cluster.server), "the server to say that it is not ready")
    with refused("UNAVAILABLE"):
        cluster.raw.succeed(task, "paid")

    pair.standby.promote()
    pair.name.switch_to(pair.standby.address)
    wait_until(lambda: is_ready(cluster.server), "the server to be ready")
    assert cluster.raw.succeed(task, "paid") == "ACCEPTED"
    assert run.result(30) == "paid"


def test_a_primary_that_is_made_read_only_under_an_open_connection_is_an_outage(pair, cluster_on):
    cluster = cluster_on(pair.url)
    cluster.start("h")
    pair.primary.execute("ALTER SYSTEM SET default_transaction_read_only = on")
    pair.primary.execute("SELECT pg_reload_conf()")

    wait_until(lambda: not is_ready(cluster.server), "the server to say that it is not ready")
    with refused("UNAVAILABLE", "read-only"):
        cluster.raw.start(stage("s"))


@pytest.mark.parametrize(("code", "status"), [("54000", "INTERNAL"), ("53100", "UNAVAILABLE")])
def test_only_an_error_that_tells_of_the_database_is_an_outage(postgres, cluster_on, code, status):
    cluster = cluster_on(db := postgres.new_database())
    execute(
        db,
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS "
        f"$$ BEGIN RAISE 'refused' USING ERRCODE = '{code}'; END $$; "
        "CREATE TRIGGER refuse BEFORE INSERT ON perdure_stages FOR EACH ROW "
        "WHEN (NEW.name = 'bad') EXECUTE FUNCTION refuse()",
    )

    with refused(status):
        cluster.raw.start(stage("bad"))
    assert cluster.raw.start(stage("good")).run_id
