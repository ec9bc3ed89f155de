import json
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from lib.processes import Server, wait_until
from perdure import Client, Pipeline, Unauthorized
from tests.support.cluster import Cluster, execute, perdure


@pytest.mark.slow
def test_policies_are_put_listed_and_deleted(cluster):
    flags = [
        "--handler",
        "h",
        "--label",
        "a=b",
        "--concurrency",
        5,
        "--rate",
        "10/m",
        "--per-label",
        "customer",
    ]
    assert cluster.cli("policy", "put", "partner", *flags, "--breaker", 3, "--max-retries", 2).returncode == 0

    (policy,) = json.loads(cluster.cli("policy", "list", "--json").stdout)
    assert (policy["rate"], policy["retry"]["max_retries"]) == ({"count": 10, "per": 60}, 2)
    assert (
        "5 at once, 10 in 1 min, a breaker at 3 failures (cooldown 30 s), for each customer"
        in cluster.cli("policy", "list").stdout
    )

    assert "--rate takes COUNT/TIME" in cluster.cli("policy", "put", "p", "--rate", "fast").stderr
    assert "not '.5s'" in cluster.cli("policy", "put", "p", "--rate", "10/.5s").stderr
    assert cluster.cli("policy", "delete", "partner").returncode == 0
    assert cluster.client.policies.list() == []


@pytest.mark.slow
def test_keys_are_managed_in_the_database_while_its_server_runs(own_cluster):
    cluster = own_cluster()
    db = ["--db", cluster.server.db]
    key = perdure("key", "create", "--role", "viewer", "--app", "shop", *db).stdout.strip()
    assert "needs an API key" in cluster.cli("runs").stderr

    with Client(cluster.address, api_key=key) as client:
        assert client.runs() == []
        (listed,) = json.loads(perdure("key", "list", "--json", *db).stdout)
        assert (listed["app"], listed["role"], key in str(listed)) == ("shop", "VIEWER", False)

        assert key not in perdure("key", "revoke", key, *db).stderr
        assert perdure("key", "revoke", listed["id"], *db).returncode == 0
        with pytest.raises(Unauthorized, match="revoked"):
            client.runs()


@pytest.mark.slow
def test_a_mistyped_database_does_not_pass_unnoticed_when_keys_are_managed(tmp_path):
    db = ["--db", f"sqlite:///{tmp_path}/typo.db"]
    assert "there is no database" in perdure("key", "list", *db).stderr
    assert "a new one was made" in perdure("key", "create", *db).stderr


@pytest.mark.slow
def test_keys_are_not_listed_or_revoked_in_a_database_that_is_not_perdures(db):
    execute(db, "CREATE TABLE orders (id INTEGER)")
    for command in (["list"], ["revoke", "5f1c0e2a9b7d4c36"]):
        done = perdure("key", *command, "--db", db)
        assert done.returncode != 0
        assert "there is no Perdure database in" in done.stderr
    assert "a new one was made" in perdure("key", "create", "--db", db).stderr


@pytest.mark.slow
def test_the_first_key_is_an_admins_and_a_worker_without_one_says_so(own_cluster):
    cluster = own_cluster()
    assert "must be an admin's" in cluster.cli("key", "create", "--role", "worker").stderr
    assert cluster.cli("key", "create").returncode == 0

    cluster.server.kill()
    worker = cluster.worker_process()
    worker.wait_for_output("cannot reach")
    cluster.server.start()
    worker.wait_for_output("refuses this worker: this server needs an API key")


def test_migrate_makes_the_schema_once(db):
    assert ["is at schema version" in perdure("db", "migrate", "--db", db).stdout for _ in range(2)] == [
        True
    ] * 2


@pytest.mark.slow
def test_a_backup_taken_under_load_restores_whole_and_its_open_runs_finish(tmp_path):
    backup, restored = tmp_path / "backup.db", f"sqlite:///{tmp_path}/restored.db"
    pipeline = Pipeline("p").stage("a", "count").wait_for_signal("go").stage("b", "count")
    started, is_over = [], []

    with Server(f"sqlite:///{tmp_path}/live.db") as server, Cluster(server, tmp_path) as cluster:
        cluster.worker_process()

        def load():
            while not is_over and len(started) < 300:
                started.append(cluster.start(pipeline).id)

        with ThreadPoolExecutor() as pool:
            loading = pool.submit(load)
            wait_until(lambda: len(started) > 20)
            before = set(started)
            result = perdure("db", "backup", backup, "--db", server.db)
            is_over.append(True)
        loading.result()

        assert (result.returncode, stat.S_IMODE(backup.stat().st_mode)) == (0, 0o600)
        assert "exists" in perdure("db", "backup", backup, "--db", server.db).stderr
        assert "locked" in perdure("db", "restore", backup, "--db", server.db).stderr

    assert perdure("db", "restore", backup, "--db", restored).returncode == 0
    with Server(restored, "--lease-seconds", 1) as server, Cluster(server, tmp_path) as cluster:
        runs = [cluster.client.get_run(run.id) for run in cluster.client.runs()]
        assert before <= {run.id for run in runs}
        assert all(list(run.view().stages) == ["a", "go", "b"] for run in runs)

        cluster.worker_process()
        for run in (waiting := [run for run in runs if run.view().stages["a"].status != "RUNNING"]):
            run.signal("go", 5)
        assert {run.result(60) for run in waiting} == {6}


@pytest.mark.slow
def test_a_file_that_is_no_backup_is_refused_and_nothing_is_made(tmp_path):
    (tmp_path / "notes.txt").write_text("not a database, but long enough to look at" * 50)
    (tmp_path / "empty").touch()

    for name, message in (
        ("notes.txt", "not a database"),
        ("empty", "not a Perdure"),
        ("missing", "no file"),
    ):
        assert (
            message
            in perdure("db", "restore", tmp_path / name, "--db", f"sqlite:///{tmp_path}/new.db").stderr
        )
        assert not (tmp_path / "new.db").exists()


def test_json_logs_are_one_object_a_line(db):
    with Server(db, "--json-logs") as server:
        lines = [json.loads(line) for line in server.output.splitlines()]
    assert any(line["level"] == "INFO" and line["message"].startswith("listening on") for line in lines)
