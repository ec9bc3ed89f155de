import json
import os
import re
import subprocess

import pytest
from typer.testing import CliRunner

from lib.processes import PERDURE, Process, Server, wait_until
from perdure import Context, Failure, Pipeline, Stage
from perdure_server.cli.command_tree import cli
from tests.integration.cli.terminal import Terminal
from tests.support.cluster import Cluster

HOSTILE = "[blink]x[/] \x1b]0;title\x07\x1b[2J\x9b2J"
COLOUR = re.compile(r"\x1b\[(?:[0-9]+;)*(?:3|9)[0-9][;m]")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(f"sqlite:///{tmp_path_factory.mktemp('db')}/perdure.db") as running:
        yield running


@pytest.fixture
def cluster(server, tmp_path):
    """Use SQLite only, since drawing on a terminal does not depend on the database."""
    with Cluster(server, tmp_path) as made:
        yield made


def test_on_a_terminal_it_redraws_in_place_within_the_screen(cluster):
    pipeline = Pipeline("[red]p").approval("first", message=HOSTILE)
    run = cluster.start(pipeline.add(*(Stage.sleep(f"nap-{n}", 0) for n in range(40))).approval("last"))

    with Terminal("watch", run.id, "--address", cluster.address, rows=16, columns=70) as terminal:
        terminal.wait_for("perdure approve")
        assert "approval: [blink]x[/] \\x1b]0;" in terminal.lines[0]

        terminal.wait_for("--reason TEXT")
        pasted = re.search(r"perdure (approve .*)", "\n".join(terminal.lines).replace("\\\n", ""))[1].split()
        assert ("--began-at" in pasted, CliRunner().invoke(cli, pasted).exit_code) == (True, 0)
        terminal.wait_for("stage 'last'")
        run.approve("last")
        assert terminal.wait() == 0

        assert terminal.lines[0].startswith("COMPLETED")
        assert terminal.lines[1].startswith(f"[red]p  {run.id}  42 of 42 ended")
        assert len(terminal.lines) < 16
        assert COLOUR.search(terminal.raw)
        assert not re.search("\x1b]|\x1b\\[2J|\x9b|\x07", terminal.raw)


def test_ctrl_c_leaves_the_run_going_and_no_color_is_respected(cluster):
    run = cluster.start(Pipeline("p").approval("review"))

    with Terminal("watch", run.id, "--address", cluster.address, env={"NO_COLOR": "1"}) as terminal:
        terminal.wait_for("WAITING_FOR_APPROVAL")
        terminal.type("\x03")
        assert terminal.wait() == 130

        assert f"The run goes on. To watch it again: perdure watch {run.id}" in "".join(terminal.lines)
        assert "Traceback" not in terminal.raw
        assert not COLOUR.search(terminal.raw)
    assert run.view().status == "RUNNING"


def test_start_waits_with_progress_on_the_terminal_and_only_the_result_in_its_output(cluster, key, tmp_path):
    (file := tmp_path / "p.yaml").write_text("name: p\nstages:\n  - {name: paid, wait_for_signal: {}}\n")
    words = ["start", file, "--wait", "--idempotency-key", key, "--address", cluster.address]

    with (tmp_path / "result").open("w") as result, Terminal(*words, stdout=result) as terminal:
        terminal.wait_for("WAITING_FOR_SIGNAL")
        cluster.client.find_run(key).signal("paid", {"cents": 5})
        assert terminal.wait() == 0
        assert terminal.lines[1].startswith("COMPLETED")
    assert json.loads((tmp_path / "result").read_text()) == {"cents": 5}


def test_in_a_pipe_start_tells_of_changes_and_of_the_failure_on_standard_error(cluster, invoke, tmp_path):
    @cluster.handler
    def refuse():
        raise Failure(HOSTILE)

    cluster.serve()
    (file := tmp_path / "p.yaml").write_text("name: p\nstages:\n  - {name: a, handler: refuse}\n")
    finished = invoke("start", file, "--wait", code=1)

    *_, change, ending, error = finished.stderr.splitlines()
    assert (change.split()[1:3], ending.split()[-1]) == (["a", "FAILED"], "FAILED")
    assert "failed at stage 'a'" in error
    assert (finished.stdout, "\x1b" in finished.stderr) == ("", False)


def test_in_a_pipe_a_large_run_gives_its_failures_and_counts_unless_all_is_asked_for(cluster, invoke):
    @cluster.handler
    def item(number: int, ctx: Context):
        if number == 150:
            raise Failure("bad item")

    run = cluster.start(Pipeline("p").add(*(Stage(f"s{n}", item, n, depends_on=[]) for n in range(300))))
    lines = invoke("watch", run.id, code=1).stdout.splitlines()

    assert len(lines) < 12
    assert sum("bad item" in line for line in lines) == 1
    assert lines[-2].endswith("300 of 300 ended: 299 COMPLETED, 1 FAILED")
    assert len(invoke("watch", run.id, "--all", code=1).stdout.splitlines()) == 301


def test_a_reader_that_leaves_ends_the_command_quietly(cluster):
    cluster.start("nobody")
    reading, writing = os.pipe()
    os.close(reading)

    words = [*PERDURE, "runs", "--address", cluster.address]
    finished = subprocess.run(words, stdout=writing, stderr=subprocess.PIPE, timeout=60)
    os.close(writing)
    assert (finished.returncode, finished.stderr) == (141, b"")


@pytest.mark.slow
def test_watching_and_following_outlast_a_restart_of_the_server(own_cluster):
    cluster = own_cluster()
    run = cluster.start("h")
    cluster.raw.heartbeat(task := cluster.raw.lease(), logs=[{"message": "before"}])
    flags = ["--address", cluster.address, "--timeout", 1]

    with (
        Process(*PERDURE, "watch", run.id, *flags) as watch,
        Process(*PERDURE, "logs", "-f", run.id, *flags) as logs,
    ):
        wait_until(lambda: "RUNNING" in watch.output and "before" in logs.output)
        cluster.server.kill()
        watch.wait_for_output("Trying again")
        cluster.server.start()
        cluster.raw.succeed(task, notes={"logs": [{"message": "after"}]})

        assert (watch.wait(), logs.wait()) == (0, 0)
        assert [line.split()[-1] for line in logs.output.splitlines()] == ["before", "after"]
