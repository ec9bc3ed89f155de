import signal
import socket
import stat

import pytest

from lib.processes import PERDURE, Process, Server, free_port, wait_until
from perdure.v1.worker_service_pb2 import LeaseRequest
from tests.support.cluster import execute, perdure


def assert_fails_briefly(finished, *phrases):
    assert finished.returncode == 1
    (line,) = finished.stderr.splitlines()
    for phrase in phrases:
        assert phrase in line


def test_by_default_it_keeps_a_private_sqlite_file_in_the_current_folder(tmp_path):
    with Process(*PERDURE, "server", env={"PERDURE_LISTEN": "localhost:0"}, cwd=tmp_path) as server:
        server.wait_for_output("listening on 127.0.0.1:")
        assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("perdure.db*")} == {0o600}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.slow
def test_it_stops_cleanly_on_a_signal_answering_those_that_wait(own_cluster, number):
    cluster = own_cluster()
    run = cluster.start("h")
    waiting = cluster.raw.work.Lease.future(
        LeaseRequest(worker_id="w", handlers=[{"name": "x"}], wait_seconds=60)
    )
    wait_until(cluster.client.workers)

    cluster.server.send(number)
    assert cluster.server.wait() == 0
    assert list(waiting.result().tasks) == []
    assert [line.split()[2] for line in cluster.server.output.splitlines()] == ["INFO", "INFO"]

    cluster.server.start()
    assert run.view().stages["h"].status == "READY"


@pytest.mark.slow
def test_a_port_in_use_is_a_short_error(tmp_path):
    with Server(f"sqlite:///{tmp_path}/a.db") as first:
        second = perdure("server", "--db", f"sqlite:///{tmp_path}/b.db", "--listen", first.address)
    assert_fails_briefly(second, f"cannot listen on {first.address}", "already in use")


@pytest.mark.slow
def test_a_second_server_on_one_sqlite_file_is_refused_by_whatever_path(tmp_path):
    (tmp_path / "link.db").symlink_to(tmp_path / "a.db")
    with Server(f"sqlite:///{tmp_path}/a.db"):
        second = perdure("server", "--db", f"sqlite:///{tmp_path}/link.db", "--listen", "127.0.0.1:0")
    assert_fails_briefly(second, "is locked: another Perdure server")


@pytest.mark.parametrize("listen", ["0.0.0.0:0", "[::]:0"])
@pytest.mark.slow
def test_it_refuses_to_listen_beyond_loopback(tmp_path, listen):
    assert_fails_briefly(perdure("server", "--listen", listen, cwd=tmp_path), "loopback only")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--db", "sqlite:///no/such/folder.db"], "No such file or directory"),
        (["--db", "sqlite:///notes.txt"], "file is not a database"),
        (["--db", "sqlite://"], "SQLite needs a file"),
        (["--db", "perdure.db"], "the database URL must look like"),
        (["--db", "mysql://user:hunter2@localhost/db"], "the database URL must look like"),
        (["--listen", "7420"], "HOST:PORT"),
        (["--lease-seconds", "0"], "the lease must be from"),
    ],
)
@pytest.mark.slow
def test_a_bad_setting_is_a_short_error(tmp_path, flags, message):
    (tmp_path / "notes.txt").write_text("not a database " * 100)
    finished = perdure("server", "--listen", "127.0.0.1:0", *flags, cwd=tmp_path)

    assert_fails_briefly(finished, message)
    assert "hunter2" not in finished.stderr
    assert (tmp_path / "notes.txt").read_text() == "not a database " * 100


@pytest.mark.slow
def test_an_unreachable_postgresql_is_a_short_error_without_the_password():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        db = f"postgresql://user:hunter2@127.0.0.1:{reserved.getsockname()[1]}/db?password=hunter2"
        finished = perdure("server", "--db", db, "--listen", f"127.0.0.1:{free_port()}")

    assert_fails_briefly(finished, "cannot open the database", "Connection refused")
    assert "hunter2" not in finished.stderr


@pytest.mark.slow
def test_a_postgresql_database_that_could_not_hold_unicode_is_refused(postgres):
    db = postgres.new_database("ENCODING 'LATIN1' TEMPLATE template0")
    assert_fails_briefly(perdure("server", "--db", db, "--listen", "127.0.0.1:0"), "encoding is LATIN1")


@pytest.mark.slow
def test_a_newer_schema_is_refused(db):
    Server(db).kill()
    execute(db, "UPDATE perdure_version SET version_num = '9999'")

    assert_fails_briefly(perdure("server", "--db", db, "--listen", "127.0.0.1:0"), "'9999', which is newer")


@pytest.mark.slow
def test_a_schema_from_before_any_release_is_refused(tmp_path):
    Server(db := f"sqlite:///{tmp_path}/perdure.db").kill()
    execute(db, "UPDATE perdure_version SET version_num = '0001'")

    assert_fails_briefly(perdure("server", "--db", db, "--listen", "127.0.0.1:0"), "use a new one")
