"""Who can reach an embedded server, and how it ends on Ctrl-C."""

import os
import signal
import sys

import pytest

import perdure
from lib.processes import Process, Worker
from perdure import App, Client
from perdure.testing import Environment
from tests.support import cluster

SCRIPT = """
import asyncio, os, signal, subprocess, sys, time, perdure
app = perdure.App()

@app.handler
def slow():
    print("began", flush=True)
    time.sleep(600)

@app.handler
def program():
    subprocess.run(["sh", "-c", "echo began; exec sleep 60"], check=True)

async def main():
    async with perdure.embedded(app, drain_seconds=600) as client:
        await (await client.start(sys.argv[2])).result()

if sys.argv[1] == "async":
    asyncio.run(main())
else:
    with perdure.embedded(app, drain_seconds=600) as client:
        client.start(sys.argv[2]).result()
"""


def outcomes_in(folder):
    with perdure.embedded(App(), f"sqlite:///{folder}/perdure.db") as client:
        (stage,) = client.get_run(client.runs()[0].id).view().stages.values()
        return cluster.outcomes(stage)


def test_with_no_listen_only_its_own_process_reaches_the_server(db):
    with perdure.embedded(App(), db) as client, Client(client.address) as second:
        run = client.start("h")
        assert [each.id for each in second.runs()] == [run.id]
        outside = cluster.perdure("runs", "--address", client.address)

    assert outside.returncode != 0
    assert "serves that program alone" in outside.stderr


def test_another_process_cannot_lease_from_a_test_environment():
    with Environment(App()) as env:
        run = env.client.start("count")
        target = "tests.support.ledger_app:app"
        with Worker(target, env.client.address, cwd=cluster.ROOT) as worker:
            worker.wait_for_output("serves that program alone")
        assert not run.view().stages["count"].attempts


@pytest.mark.slow
def test_with_listen_other_processes_reach_the_server(tmp_path):
    with perdure.embedded(App(), f"sqlite:///{tmp_path}/db", listen="127.0.0.1:0") as client:
        client.start("h")
        assert "RUNNING" in cluster.perdure("runs", "--address", client.address).stdout


@pytest.mark.slow
@pytest.mark.parametrize("style", ["plain", "async"])
def test_ctrl_c_says_what_it_waits_for_and_a_second_hands_that_back(tmp_path, style):
    with Process(sys.executable, "-c", SCRIPT, style, "slow", cwd=tmp_path) as script:
        script.wait_for_output("began")
        script.send(signal.SIGINT)
        script.wait_for_output("waiting up to 600 s for 'slow' to finish. Press Ctrl-C again")
        script.send(signal.SIGINT)
        script.wait()
    assert outcomes_in(tmp_path) == ["RELEASED"]


@pytest.mark.slow
def test_a_ctrl_c_that_also_ends_a_handlers_subprocess_costs_the_stage_nothing(tmp_path):
    with Process(sys.executable, "-c", SCRIPT, "plain", "program", cwd=tmp_path) as script:
        script.wait_for_output("began")
        os.killpg(script.pid, signal.SIGINT)
        script.wait()
    assert outcomes_in(tmp_path) == ["RELEASED"]
