"""A newer caller is refused what this server would ignore, and each side can learn the other's version."""

import json
import tomllib

import pytest

from lib.processes import wait_until
from perdure import StageStatus
from perdure._shared import versions
from perdure.v1.worker_service_pb2 import ReportResultsRequest
from tests.compat.release import ROOT
from tests.support.calls import Caller, request_for

both_ways = pytest.mark.parametrize("way", [Caller.unary, Caller.streamed], ids=["unary", "streamed"])

# The fields 99 and 1000 with the value 1, as a newer release might send them.
NEW_OPTION, NEW_ADVICE = b"\x98\x06\x01", b"\xc0\x3e\x01"
STAGE = {"name": "new", "handler": "unserved"}


@pytest.fixture
def caller(cluster):
    with Caller(cluster.address) as made:
        yield made


def start_request(**options):
    return request_for("StartRun", pipeline={"name": "newer", "stages": [STAGE | options]})


def lease(cluster, caller, handler, **offer):
    run = cluster.client.start(handler)
    (task,) = caller("Lease", worker_id="newer", handlers=[{"name": handler, **offer}]).tasks
    return run, task.lease_token


def assert_names_the_option(message, of="Stage"):
    assert f"perdure.v1.{of} has the field number 99" in message
    assert message.endswith("upgrade the server")


@both_ways
def test_an_unknown_stage_option_is_refused(caller, way):
    request = start_request()
    request.pipeline.stages[0].MergeFromString(NEW_OPTION)

    answer = way(caller, "StartRun", request)
    assert answer.code == "INVALID_ARGUMENT"
    assert_names_the_option(answer.message)


@pytest.mark.parametrize(
    ("method", "sent", "named"),
    [
        (
            "StartRun",
            start_request(retry={"backoff": 300}),
            "Retry.backoff (field number 3) has the value 300",
        ),
        (
            "ListRuns",
            request_for("ListRuns", statuses=[1, 40, 2]),
            "statuses (field number 1) has the value 40",
        ),
    ],
    ids=["single", "packed"],
)
def test_an_unknown_enum_value_is_refused(caller, method, sent, named):
    answer = caller.unary(method, sent)
    assert answer.code == "INVALID_ARGUMENT"
    assert named in answer.message


def test_an_unknown_field_that_is_only_advice_is_ignored(caller):
    request = start_request()
    request.pipeline.stages[0].MergeFromString(NEW_ADVICE)
    assert caller.unary("StartRun", request).code == "OK"


def test_only_the_affected_start_of_a_batch_is_refused(caller):
    request = request_for("StartRuns", requests=[start_request()] * 3)
    request.requests[1].pipeline.stages[0].MergeFromString(NEW_OPTION)

    answers = caller.unary("StartRuns", request).response.answers
    assert [answer.WhichOneof("outcome") for answer in answers] == ["started", "refused", "started"]
    assert_names_the_option(answers[1].refused.message)


@both_ways
def test_only_the_affected_results_of_a_report_are_refused(cluster, caller, way):
    plain, plain_token = lease(cluster, caller, "newer-plain")
    appending, appending_token = lease(cluster, caller, "newer-appending")
    workflow, turn_token = lease(cluster, caller, "newer-workflow", workflow=True)
    request = request_for(
        "ReportResults",
        results=[
            {
                "lease_token": appending_token,
                "success": {"append": [STAGE]},
                "notes": {"logs": [{"message": "kept"}]},
            },
            {"lease_token": plain_token, "success": {"output_json": "1"}},
            {"lease_token": turn_token, "turn": {"consumed": 1, "steps": [{"entry": 1, "stage": STAGE}]}},
        ],
        lease={"worker_id": "newer", "handlers": [{"name": "newer-plain"}]},
    )
    for message in (
        request.results[0].success.append[0],
        request.results[2].turn.steps[0].stage,
        request.lease,
    ):
        message.MergeFromString(NEW_OPTION)

    response = way(caller, "ReportResults", request).response
    assert [answer.verdict for answer in response.answers] == [3, 1, 3]
    assert_names_the_option(response.answers[0].message)
    assert way(caller, "ReportResults", request).response == response

    assert plain.result(60) == 1
    assert appending.wait(60).error.code == "VALIDATION_ERROR"
    assert "kept" in [line.message for line in appending.logs()]
    (stage,) = workflow.view().stages.values()
    assert stage.attempts[0].outcome == "STALLED"
    assert_names_the_option(stage.attempts[0].error.message)


def test_only_the_affected_lease_of_a_heartbeat_is_lost(cluster, caller):
    kept, kept_token = lease(cluster, caller, "newer-kept")
    failed, failed_token = lease(cluster, caller, "newer-failed")
    request = request_for("Heartbeat", leases=[{"lease_token": kept_token}, {"lease_token": failed_token}])
    request.leases[1].notes.MergeFromString(NEW_OPTION)

    assert [state.held for state in caller.unary("Heartbeat", request).response.leases] == [True, False]
    assert kept.view().stages["newer-kept"].status is StageStatus.RUNNING
    assert_names_the_option(failed.wait(60).error.message, of="Notes")


def test_a_client_can_see_the_versions_of_the_server_and_the_workers(cluster, caller):
    @cluster.handler
    async def versioned() -> None: ...

    cluster.serve()
    worker = wait_until(
        lambda: next((w for w in cluster.client.workers() if "versioned" in w.handlers), None)
    )

    assert worker.sdk == f"python/{versions.RELEASE}"
    assert cluster.client.server_version() == versions.RELEASE
    assert caller("GetServerInfo").protocol == versions.PROTOCOL


def test_every_sdk_states_the_same_versions():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == versions.RELEASE
    assert json.loads((ROOT / "sdk/node/package.json").read_text())["version"] == versions.RELEASE
    for language, path in (("go", "sdk/go/version.go"), ("node", "sdk/node/src/rpc/version.ts")):
        source = (ROOT / path).read_text()
        assert f'"{language}/{versions.RELEASE}"' in source
        assert f'"{versions.PROTOCOL}"' in source


def test_the_secrets_of_a_refused_result_are_masked_in_its_log_lines(cluster, caller):
    run, token = lease(cluster, caller, "logs_a_secret")
    patch, notes = {"secrets_json": {"k": '"sk-live-1234"'}}, {"logs": [{"message": "got sk-live-1234"}]}
    request = ReportResultsRequest(
        results=[{"lease_token": token, "success": {}, "patch": patch, "notes": notes}]
    )
    request.results[0].success.MergeFromString(NEW_OPTION)

    assert_names_the_option(cluster.raw.work.ReportResults(request).answers[0].message, of="Success")
    assert [line.message for line in run.logs()] == ["got [REDACTED]"]
