"""Child processes under `perdure worker` and `perdure dev`, and `perdure worker --processes`."""

import json
import os
import signal

import psutil
import pytest

from lib.processes import PERDURE, Process, Worker, wait_until
from perdure import Client
from tests.support.cluster import ROOT, Cluster, perdure
from tests.support.process_app import is_gone, processes_of, wait_until_gone

pytestmark = pytest.mark.slow

TARGET = "tests.support.process_app:app"
IMPORTS = {
    "PYTHONPATH": os.pathsep.join([*filter(None, [os.getenv("PYTHONPATH")]), str(ROOT), str(ROOT / "tools")])
}

SHOP = """
import ctypes, os, time
from perdure import App, Context

app = App()

@app.handler
def wait_for_file(path: str, ctx: Context):
    ctx.save_progress([os.getpid()])
    while not os.path.exists(path):
        time.sleep(0.01)

@app.handler
def hold_the_gil(path: str):
    open(path, "w").close()
    ctypes.PyDLL(None).sleep(600)
"""


@pytest.fixture
def client(server, tmp_path):
    with Cluster(server, tmp_path) as cluster:
        yield cluster.client
        cluster.cancel_open_runs()


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def test_nothing_outlives_a_killed_worker(server, client):
    with Worker(TARGET, server.address, env=IMPORTS) as worker:
        processes = processes_of(client.start("hang")) + descendants(worker)
        worker.send(signal.SIGKILL)
        wait_until_gone(processes)


def test_a_child_finishes_during_a_drain_even_if_every_process_is_signalled(server, client, tmp_path):
    with Worker(TARGET, server.address, env=IMPORTS) as worker:
        run = client.start("wait_for_file", str(tmp_path / "go"))
        [child] = processes_of(run)
        for process in [*descendants(worker), psutil.Process(worker.pid)]:
            process.terminate()
        worker.wait_for_output("draining 1 attempts")
        (tmp_path / "go").touch()
        assert (run.result(60), worker.wait()) == (child.pid, 0)


def test_dev_runs_children_and_leaves_none_when_it_is_killed(tmp_path):
    env = IMPORTS | {"PERDURE_LISTEN": "127.0.0.1:0", "PERDURE_HTTP": "127.0.0.1:0"}
    with Process(*PERDURE, "dev", TARGET, env=env, cwd=tmp_path) as dev:
        dev.wait_for_output(" serves ")
        with Client(dev.output.partition("Address")[2].split()[0]) as client:
            processes = processes_of(client.start("hang"))
        dev.send(signal.SIGKILL)
        wait_until_gone(processes)


@pytest.fixture
def supervised(server, tmp_path):
    """Gives a function that starts two workers under a supervisor."""
    (tmp_path / "shop.py").write_text(SHOP)
    return lambda *flags: Worker("shop:app", server.address, "--processes", 2, *flags, cwd=tmp_path)


def wait_for_count(process, text, count):
    wait_until(lambda: process.output.count(text) >= count, f"{text!r} {count} times")


def occupy_both(client, path):
    """Give each of two workers with one slot a run, and return the runs."""
    runs = [client.start("wait_for_file", str(path)) for _ in range(2)]
    assert len({processes_of(run)[0] for run in runs}) == 2
    return runs


@pytest.mark.parametrize("to_all", [False, True], ids=["Ctrl-C", "SIGTERM to every process"])
def test_workers_get_the_options_and_all_drain(supervised, client, tmp_path, to_all):
    with supervised("--slots", 1, "--worker-id", "shop", "--json-logs") as supervisor:
        runs, processes = occupy_both(client, tmp_path / "go"), descendants(supervisor)
        for process in processes if to_all else []:
            process.terminate()
        os.killpg(supervisor.pid, signal.SIGTERM if to_all else signal.SIGINT)
        wait_for_count(supervisor, "draining 1 attempts", 2)
        (tmp_path / "go").touch()

        assert supervisor.wait() == 0
        stages = [run.wait(60).stages["wait_for_file"] for run in runs]
        assert sorted(each.worker for stage in stages for each in stage.attempts) == ["shop-1", "shop-2"]
        assert all(map(json.loads, supervisor.output.splitlines()))
        wait_until_gone(processes)


def test_a_crashed_worker_is_restarted_with_backoff_and_a_second_signal_ends_the_drain(
    supervised, client, tmp_path
):
    with supervised("--slots", 1, "--drain-seconds", 600) as supervisor:
        wait_for_count(supervisor, " serves ", 2)
        for count, delay in [(3, 0.5), (4, 1)]:
            newest = supervisor.output.rpartition(" serves ")[0].rpartition(":")[2]
            psutil.Process(int(newest)).kill()
            supervisor.wait_for_output(f"it starts again in {delay} s")
            wait_for_count(supervisor, " serves ", count)
        assert "worker 2 was killed by SIGKILL" in supervisor.output

        processes_of(client.start("wait_for_file", str(tmp_path / "never")))
        supervisor.send(signal.SIGTERM)
        supervisor.wait_for_output("draining 1 attempts")
        supervisor.send(signal.SIGTERM)
        assert supervisor.wait() == 0


def test_no_worker_outlives_a_killed_supervisor(supervised, client, tmp_path):
    with supervised() as supervisor:
        client.start("hold_the_gil", str(tmp_path / "held"))
        wait_until((tmp_path / "held").exists)
        processes = descendants(supervisor)
        assert not any(map(is_gone, processes))
        supervisor.send(signal.SIGKILL)
        wait_until_gone(processes)


def test_a_start_up_error_ends_the_command_with_its_message(server, tmp_path):
    finished = perdure("worker", "missing:app", "--processes", 3, "--address", server.address, cwd=tmp_path)
    [line] = finished.stderr.splitlines()
    assert (finished.returncode, "cannot import 'missing'" in line) == (1, True)
