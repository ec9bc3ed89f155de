"""No server writes to a database that a later release has migrated."""

import json
import signal
import subprocess
from urllib.request import urlopen

import grpc
import pytest

from lib.postgres import pgbouncer, pgbouncer_program
from lib.processes import PERDURE, Server, wait_until
from perdure import Pipeline
from perdure.v1.log_service_pb2 import WriteLogRequest
from perdure.v1.run_service_pb2 import DeleteRunRequest, GetRunRequest, SignalRunRequest
from perdure_server.store import tables
from tests.compat import stored
from tests.support.cluster import Cluster, execute
from tests.support.raw import Raw

pytestmark = pytest.mark.slow


def perdure(*words):
    return subprocess.run([*PERDURE, *words], capture_output=True, text=True, timeout=120)


def schema_version(db):
    return execute(db, "SELECT version_num FROM perdure_version")[0][0]


def all_rows(db):
    return {name: set(execute(db, f"SELECT * FROM {name}")) for name in tables.metadata.tables}


def test_a_migration_is_refused_until_the_released_server_has_stopped(release, db, tmp_path):
    with release.server(db) as old, Cluster(old, tmp_path) as cluster:
        run_id = cluster.raw.start({"name": "paid", "wait_for_signal": {}}).run_id
        if stored.kind_of(db) == "postgresql":
            listening = (
                "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND query LIKE 'LISTEN%%'"
            )
            wait_until(lambda: execute(db, listening))

        for words in (["db", "migrate"], ["server", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"]):
            refused = perdure(*words, "--db", db)
            assert refused.returncode != 0
            assert "is using it" in refused.stderr or "is still using it; stop every" in refused.stderr
        assert schema_version(db) == "0001.2"
        cluster.raw.runs.SignalRun(SignalRunRequest(run_id=run_id, name="paid", payload_json="7"))
        old.stop()

    with Server(db) as new, Cluster(new, tmp_path) as cluster:
        assert cluster.client.get_run(run_id).result(60) == 7

    refused = release.cli("server", "--db", db, "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0")
    assert (refused.returncode != 0, "upgrade Perdure" in refused.stderr) == (True, True)


def test_a_released_server_behind_a_pooler_is_noticed_and_if_frozen_is_shut_out(release, postgres, tmp_path):
    if pgbouncer_program() is None:
        pytest.skip("PgBouncer is not installed")

    db = postgres.new_database()
    with (
        pgbouncer(postgres, "transaction") as port,
        release.server(db.replace(f":{postgres.port}/", f":{port}/")) as old,
    ):
        raw = Raw(old.address)
        ended = raw.start({"name": "done", "handler": "h"}).run_id
        raw.succeed(raw.lease())
        run_id = raw.start({"name": "work", "handler": "h"}).run_id
        task = raw.lease()

        assert "is still using it" in perdure("db", "migrate", "--db", db).stderr
        old.send(signal.SIGSTOP)
        # If it froze in a transaction, its locks would keep the migration waiting.
        frozen = "application_name = 'perdure' AND datname = current_database() AND state != 'idle'"
        execute(db, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {frozen}")
        assert perdure("db", "migrate", "--db", db).returncode == 0
        old.send(signal.SIGCONT)
        before = all_rows(db)
        for write in (
            lambda: raw.succeed(task, "from the old server"),
            lambda: raw.start({"name": "new", "handler": "h"}),
            lambda: raw.runs.SignalRun(SignalRunRequest(run_id=run_id, name="s")),
            lambda: raw.runs.DeleteRun(DeleteRunRequest(run_id=ended)),
            lambda: raw.logs.WriteLog(WriteLogRequest(message="hello")),
        ):
            with pytest.raises(grpc.RpcError):
                write()
        assert all_rows(db) == before
        raw.close()

    with Server(db) as new, Cluster(new, tmp_path) as cluster:
        assert cluster.raw.succeed(task, "from the new server") == "ACCEPTED"
        assert cluster.client.get_run(run_id).result(60) == "from the new server"


def test_a_migration_by_the_owner_notices_a_server_of_another_role_and_keeps_its_grants(
    release, postgres, tmp_path
):
    db = postgres.new_database()
    owner, role = (f"{name}_{db.rpartition('/')[2]}" for name in ("owner", "server"))
    as_owner, as_role = (db.replace("postgres@", f"{name}@") for name in (owner, role))
    execute(db, f"CREATE ROLE {owner} LOGIN; CREATE ROLE {role} LOGIN; GRANT ALL ON SCHEMA public TO {owner}")
    assert release.cli("db", "migrate", "--db", as_owner).returncode == 0
    execute(as_owner, f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}")

    with release.server(as_role):
        assert "is still using it" in perdure("db", "migrate", "--db", as_owner).stderr
    assert perdure("db", "migrate", "--db", as_owner).returncode == 0

    with Server(as_role) as server, Cluster(server, tmp_path) as cluster:
        cluster.client.schedules.put("hourly", "h", cron="@hourly")
        assert cluster.start(Pipeline("p").sleep("nap", 0)).result(60) is None


def test_a_server_of_this_release_is_not_taken_for_a_released_one(release, postgres):
    db = postgres.new_database()
    execute(db, "CREATE SCHEMA other")
    in_other_schema = f"{db}?options=-c%20search_path%3Dother"
    assert release.cli("db", "migrate", "--db", in_other_schema).returncode == 0
    with Server(db):
        assert perdure("db", "migrate", "--db", in_other_schema).returncode == 0


def test_a_backup_that_was_restored_over_a_migrated_database_is_refused(db):
    stored.restore(db)
    execute(db, "CREATE TABLE perdure_operations (id TEXT)")
    assert "restore the backup into an empty database" in perdure("db", "migrate", "--db", db).stderr


def test_a_running_server_stops_writing_when_its_database_is_migrated_and_says_why(postgres, tmp_path):
    db = postgres.new_database()
    with Server(db) as server, Cluster(server, tmp_path) as cluster:
        run = cluster.start("h")
        task = cluster.raw.lease()
        execute(db, "UPDATE perdure_version SET version_num = '0003'")

        why = "database has gone from schema version 0002 to 0003; upgrade this server"
        with pytest.raises(grpc.RpcError, match=why) as refused:
            cluster.raw.succeed(task, 1)
        assert refused.value.code() is grpc.StatusCode.UNAVAILABLE
        assert execute(db, "SELECT status FROM perdure_stages") == [("RUNNING",)]
        assert why in server.output
        with pytest.raises(grpc.RpcError, match=why):
            cluster.raw.runs.GetRun(GetRunRequest(run_id=run.id))
        with pytest.raises(OSError, match="503"):
            urlopen(f"{server.url}/readyz")

        execute(db, "UPDATE perdure_version SET version_num = '0002'")
        assert cluster.raw.succeed(task, 2) == "ACCEPTED"
        assert run.result(60) == 2


def test_db_show_names_every_stored_field_and_masks_secrets(db, tmp_path):
    with Server(db) as server, Cluster(server, tmp_path) as cluster:
        pipeline = Pipeline("p", secrets={"token": "hunter2-hunter2"}).stage("a", "h")
        pipeline.stage("b", "h", depends_on=[]).approval("ok", message="Use hunter2-hunter2?", depends_on=[])
        run = cluster.start(pipeline)
        tasks = cluster.raw.ready()
        cluster.raw.fail(tasks["a"], message="hunter2-hunter2 was refused")
        shown = perdure("db", "show", run.id, "--db", db).stdout

    run_row, a, b, ok = map(json.loads, shown.splitlines())
    assert (run_row["row"], run_row["format"], run_row["open_count"]) == ("run", 2, 2)
    assert (a["status"], a["error"]["message"]) == ("FAILED", "[REDACTED] was refused")
    assert (b["kind"]["tag"], b["lease"]["worker_id"], b["spec"]["handler"]) == ("handler", "raw", "h")
    assert ok["approval"] == {"message": "Use [REDACTED]?", "decision": None}
    assert tasks["b"].lease_token.rpartition(".")[2] not in shown
    assert "there is no run 'abc'" in perdure("db", "show", "abc", "--db", db).stderr


def test_db_show_reads_the_released_rows_once_they_are_migrated(db):
    stored.restore(db)
    ((run_id,),) = execute(db, "SELECT min(id) FROM perdure_runs WHERE name = 'sequence'")
    assert "run `perdure db migrate` first" in perdure("db", "show", run_id, "--db", db).stderr

    perdure("db", "migrate", "--db", db)
    rows = list(map(json.loads, perdure("db", "show", run_id, "--db", db).stdout.splitlines()))
    assert ({row["format"] for row in rows}, rows[1]["kind"]["tag"]) == ({1}, "workflow")
