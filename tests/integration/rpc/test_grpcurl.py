import json
import os
import re
import shutil
import subprocess

import pytest

from lib.environment import ROOT


@pytest.fixture
def call(grpcurl, cluster):
    def run(*words, data=None):
        body = ["-d", data] if data else []
        command = [grpcurl, "-plaintext", *body, cluster.address, *words]
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout

    return run


def test_a_run_can_be_started_and_worked_by_hand(call):
    pipeline = r'{"pipeline":{"name":"hi","stages":[{"name":"a","handler":"greet","input_json":"\"Ada\""}]}}'
    run_id = json.loads(call("perdure.v1.RunService/StartRun", data=pipeline))["runId"]

    lease = call("perdure.v1.WorkerService/Lease", data='{"worker_id":"me","handlers":[{"name":"greet"}]}')
    (task,) = json.loads(lease)["tasks"]
    assert task["inputJson"] == '"Ada"'

    result = r'{"results":[{"lease_token":"TOKEN","success":{"output_json":"\"Hello\""}}]}'
    call("perdure.v1.WorkerService/ReportResults", data=result.replace("TOKEN", task["leaseToken"]))

    view = json.loads(call("perdure.v1.RunService/GetRun", data=json.dumps({"run_id": run_id})))
    assert (view["run"]["status"], view["stages"][0]["outputJson"]) == ("RUN_STATUS_COMPLETED", '"Hello"')


def test_depends_on_and_retry_mean_in_json_what_they_mean_in_python(call, cluster):
    stages = [
        {"name": "a", "handler": "h", "retry": {}},
        {"name": "root", "handler": "h", "depends_on": []},
        {"name": "after-a", "handler": "h", "depends_on": ["a"]},
    ]
    started = call(
        "perdure.v1.RunService/StartRun", data=json.dumps({"pipeline": {"name": "p", "stages": stages}})
    )

    tasks = cluster.raw.ready()
    assert tasks.keys() == {"a", "root"}
    cluster.raw.fail(tasks["a"])
    retried = cluster.raw.lease()
    first = cluster.client.get_run(json.loads(started)["runId"]).view().stages["a"]
    assert (retried.stage, first.retry_count) == ("a", 1)
    assert (first.attempts[1].started_at - first.attempts[0].ended_at).total_seconds() >= 0.8


def test_reflection_and_health_are_on(call):
    assert {"perdure.v1.RunService", "perdure.v1.WorkerService"} <= set(call("list").split())
    assert json.loads(call("grpc.health.v1.Health/Check")) == {"status": "SERVING"}


@pytest.mark.slow
def test_the_cookbook_prints_what_it_says(grpcurl, own_cluster):
    if shutil.which("jq") is None:
        pytest.skip("jq is not installed")
    script = "".join(
        re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "reference" / "protocol.md").read_text(), re.DOTALL)
    )

    variables = os.environ | {"PERDURE_ADDRESS": own_cluster().address}
    command = ["bash", "-e", "-o", "pipefail", "-c", script]
    finished = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)

    assert (finished.returncode, finished.stderr) == (0, "")
    assert finished.stdout.splitlines() == re.findall("# prints: (.*)", script)
