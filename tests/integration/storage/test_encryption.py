"""What an encrypted database hides, which keys it needs, and how it is rekeyed."""

import base64
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lib.postgres import throwaway_postgres
from lib.processes import PERDURE, Process, Server, wait_until
from perdure import Client, InvalidRequest, Pipeline, Unavailable, embedded
from tests.support import web
from tests.support.cluster import Cluster, execute, on_postgresql, on_sqlite, perdure
from tests.support.marked_app import MARKER, SECRET, app, echo, plant, traces_in

KEY = "--encryption-key-file"


def folder_of(db):
    return Path(db.removeprefix("sqlite:///")).parent


def key_ids(db):
    return execute(db, "SELECT key_ids FROM perdure_encryption")[0][0].split()


def put_first(key_file, other):
    key_file.write_text(other.read_text() + key_file.read_text())


@on_sqlite
@pytest.mark.slow
def test_a_marker_is_in_no_byte_of_the_database_its_log_a_backup_or_the_blobs(serve, db, new_key_file):
    cluster = serve(KEY, new_key_file())
    cluster.serve(app)
    check = plant(cluster)
    cluster.server.kill()
    assert traces_in(folder_of(db)) == []

    cluster.server.start()
    run = check()
    assert perdure("db", "backup", folder_of(db) / "backup", "--db", db).returncode == 0
    assert traces_in(folder_of(db)) == []
    assert MARKER not in cluster.server.output

    page = web.get(cluster.server, f"/runs/{run.id}/stages/0").html
    assert MARKER in page
    assert SECRET not in page
    shown = perdure("db", "show", run.id, "--db", db, KEY, cluster.server.command[-1])
    assert f"approve {MARKER}" in shown.stdout


@pytest.mark.slow
def test_a_marker_is_in_no_byte_of_postgresqls_files(needs_postgres, tmp_path, store, new_key_file):
    with (
        throwaway_postgres() as postgres,
        Server(db := postgres.new_database(), KEY, new_key_file(), "--blobs", store) as server,
        Cluster(server, tmp_path) as cluster,
    ):
        cluster.serve(app)
        plant(cluster)()
        execute(db, "CHECKPOINT")
        [[data]] = execute(db, "SHOW data_directory")
        assert traces_in(Path(data), store) == []


@pytest.mark.slow
def test_a_server_refuses_to_start_with_a_missing_or_wrong_key(db, new_key_file, tmp_path):
    with embedded(app, db, encryption_key_file=(right := new_key_file())) as client:
        run_id = client.start(echo, MARKER).id

    refused = perdure("server", "--db", db, "--listen", "127.0.0.1:0", "--http", "off")
    assert (refused.returncode, refused.stderr) == (
        1,
        f"perdure: the database is encrypted; give its key with {KEY}\n",
    )
    with (
        pytest.raises(Unavailable, match="wrong does not have"),
        embedded(app, db, encryption_key_file=new_key_file("wrong")),
    ):
        pass
    with (
        pytest.raises(InvalidRequest, match="No such file"),
        embedded(app, db, encryption_key_file=tmp_path / "gone"),
    ):
        pass

    with embedded(app, db, encryption_key_file=right) as client:
        assert client.get_run(run_id).result(60) == MARKER
    assert perdure("key", "create", "--db", db).returncode == 0


def test_embedded_reads_the_variable_and_never_repeats_a_key_that_was_given_as_a_path(
    tmp_path, new_key_file, monkeypatch
):
    db, key_file = f"sqlite:///{tmp_path}/perdure.db", new_key_file()
    monkeypatch.setenv("PERDURE_ENCRYPTION_KEY_FILE", key := key_file.read_text().strip())
    with pytest.raises(InvalidRequest, match="put the key in a file") as raised, embedded(app, db):
        pass
    assert key[-12:] not in str(raised.value)

    monkeypatch.setenv("PERDURE_ENCRYPTION_KEY_FILE", str(key_file))
    with embedded(app, db) as client:
        client.start(echo, MARKER).wait(60)
    assert traces_in(tmp_path) == []


def test_a_key_file_is_read_as_people_save_it(tmp_path):
    key, file, db = os.urandom(32), tmp_path / "key", f"sqlite:///{tmp_path}/perdure.db"
    text = base64.b64encode(key).decode()
    forms = [
        text,
        f"\ufeff# production\r\n\r\n {text} # 2030\r\n",
        key.hex().upper(),
        base64.urlsafe_b64encode(key).decode().rstrip("="),
    ]
    for form in forms:
        file.write_text(form, newline="")
        with embedded(app, db, encryption_key_file=file) as client:
            assert client.start(echo, MARKER, idempotency_key="once").result(60) == MARKER

    for content, words in [
        (b"", "has no key"),
        (b"hunter2", "line 1 "),
        (text.encode("utf-16"), "UTF-8"),
        (text[:-5].encode(), "32 random"),
    ]:
        file.write_bytes(content)
        with (
            pytest.raises(InvalidRequest, match=words) as raised,
            embedded(app, db, encryption_key_file=file),
        ):
            pass
        assert "hunter2" not in str(raised.value)


@pytest.mark.slow
def test_a_rekey_encrypts_and_then_rotates_while_the_server_works(serve, db, store, new_key_file):
    before = serve("--blobs", store)
    before.serve(app)
    check = plant(before)
    key_file = new_key_file()
    if is_sqlite := db.startswith("sqlite"):
        assert traces_in(folder_of(db))

    refused = perdure("db", "rekey", "--db", db, KEY, key_file)
    assert f"has no {KEY}" in refused.stderr
    assert key_ids(db) == ["none"]

    before.server.kill()
    before.server._flags += (KEY, key_file)
    before.server.start()
    assert "run `perdure db rekey`" in before.server.output
    is_over, newer = threading.Event(), new_key_file("newer")

    def work():
        runs = []
        while not is_over.is_set():
            runs.append(before.client.start(echo, MARKER, secrets={"password": SECRET}))
            runs[-1].wait(60)
        return runs

    with ThreadPoolExecutor() as threads:
        working = threads.submit(work)
        try:
            assert perdure("db", "rekey", "--db", db, KEY, key_file).returncode == 0
            [old_id] = key_ids(db)
            assert not is_sqlite or traces_in(folder_of(db), store) == []

            (both := key_file.with_name("both")).write_text(newer.read_text() + key_file.read_text())
            assert "does not find the new key" in perdure("db", "rekey", "--db", db, KEY, both).stderr
            put_first(key_file, newer)
            assert perdure("db", "rekey", "--db", db, KEY, key_file).returncode == 0
        finally:
            is_over.set()
    assert old_id not in key_ids(db)

    before.server.kill()
    key_file.write_text(newer.read_text())
    before.server.start()
    check()
    assert {run.result(60) for run in working.result()} == {MARKER}
    assert "ERROR" not in before.server.output


@pytest.mark.slow
def test_a_rekey_that_is_killed_half_way_loses_nothing(serve, db, store, new_key_file):
    cluster = serve(KEY, key_file := new_key_file(), "--blobs", store)
    cluster.serve(app)
    check = plant(cluster)
    put_first(key_file, newer := new_key_file("newer"))
    states = "SELECT substr(state, 2, 4) FROM perdure_stages GROUP BY 1"

    with Process(*PERDURE, "db", "rekey", "--db", db, KEY, key_file) as rekeying:
        wait_until(lambda: len(execute(db, states)) == 2, "some stages to have each key")
        rekeying.kill()
    assert len(key_ids(db)) == 2

    cluster.server.kill()
    assert "does not have" in perdure("server", "--db", db, "--listen", "127.0.0.1:0", KEY, newer).stderr
    cluster.server.start()
    run = check()

    assert perdure("db", "rekey", "--db", db, KEY, key_file).returncode == 0
    assert len(execute(db, states)) == 1
    cluster.server.kill()
    key_file.write_text(newer.read_text())
    cluster.server.start()
    assert {each.message for each in run.logs()} == {f"log {MARKER} [REDACTED]"}
    [large] = cluster.client.runs(name="large")
    assert cluster.client.get_run(large.id).view().stages["2999"].input == MARKER


@on_postgresql
def test_a_server_without_the_key_stops_writing_once_another_encrypts(serve, db, new_key_file):
    without = serve()
    old = without.client.start(Pipeline("old").stage("s", echo, "old"))
    with_key = serve(KEY, new_key_file())
    with Client(without.address, timeout=0.5) as hurried, pytest.raises(Unavailable, match="is encrypted"):
        hurried.start(echo, MARKER)
    with_key.serve(app)
    assert with_key.client.get_run(old.id).result(60) == "old"
