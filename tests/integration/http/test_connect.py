"""Every RPC is served as JSON over HTTP, as the Connect protocol has it, and is in the OpenAPI document."""

import json
import socket
from urllib.parse import urlsplit

import jsonschema
import pytest
from google.protobuf.json_format import MessageToDict
from openapi_spec_validator import validate

from lib.processes import wait_until
from perdure import Pipeline
from perdure.v1 import run_service_pb2
from tests.support.calls import METHODS, Caller, Things

RUNS = "/perdure.v1.RunService"


def path_of(method):
    return f"/{METHODS[method].containing_service.full_name}/{method}"


@pytest.mark.slow
def test_every_rpc_works_and_its_request_and_reply_fit_the_openapi_document(guarded, guarded_server):
    validate(document := guarded.get("/api/openapi.json").json())

    def check(value, part):
        schema = part["content"]["application/json"]["schema"]
        jsonschema.validate(
            value, {**schema, "components": document["components"]}, jsonschema.Draft202012Validator
        )
        assert (
            value.keys()
            <= document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]["properties"].keys()
        )

    with Caller(guarded_server.address, guarded_server.keys["admin"]) as owner:
        for method in METHODS:
            body, operation = (
                MessageToDict(Things(owner).request(method)),
                document["paths"][path_of(method)]["post"],
            )
            assert guarded.post(path_of(method), json=body).status_code == 401, method
            if "viewer" not in operation["description"]:
                refused = guarded.post(path_of(method), json=body, headers=guarded.as_role("viewer"))
                assert (refused.status_code, refused.json()["code"]) == (403, "permission_denied"), method

            reply = guarded.post(path_of(method), json=body, headers=guarded.as_role("admin"))
            assert reply.status_code == 200, (method, reply.text)
            check(body, operation["requestBody"])
            check(reply.json(), operation["responses"]["200"])


def test_a_worker_needs_only_json_and_either_spelling_of_a_field(cluster, http):
    run = cluster.client.start("by-hand", 20)
    offer = {"worker_id": "w", "handlers": [{"name": "by-hand"}]}
    (task,) = http.post("/perdure.v1.WorkerService/Lease", json=offer).json()["tasks"]
    result = {
        "leaseToken": task["leaseToken"],
        "success": {"outputJson": json.dumps(int(task["inputJson"]) + 1)},
    }
    reply = http.post("/perdure.v1.WorkerService/ReportResults", json={"results": [result]})
    assert (reply.json(), run.result(60)) == ({"answers": [{"verdict": "VERDICT_ACCEPTED"}]}, 21)


def test_the_binary_form_and_a_timeout_work(cluster, http):
    run = cluster.client.start(Pipeline("p").sleep("nap", 600))
    request = run_service_pb2.GetRunRequest(run_id=run.id).SerializeToString()
    reply = http.post(f"{RUNS}/GetRun", content=request, headers={"Content-Type": "application/proto"})
    assert run_service_pb2.GetRunResponse.FromString(reply.content).run.name == "p"

    reply = http.post(
        f"{RUNS}/WaitRun", json={"runId": run.id, "waitSeconds": 60}, headers={"Connect-Timeout-Ms": "50"}
    )
    assert (reply.status_code, reply.json()["code"]) == (504, "deadline_exceeded")


def test_a_long_poll_ends_when_its_client_goes_and_takes_no_task(cluster, http):
    body = json.dumps({"workerId": "gone", "handlers": [{"name": "for-the-gone"}], "waitSeconds": 60})
    address = urlsplit(cluster.server.url)
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(
            f"POST /perdure.v1.WorkerService/Lease HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_until(lambda: any(each.id == "gone" for each in cluster.client.workers()))
    http.get("/livez")
    run = cluster.client.start("for-the-gone")
    (task,) = cluster.raw.lease_all("for-the-gone", wait=10)
    assert task.run_id == run.id


@pytest.mark.parametrize(
    ("method", "body", "status", "message"),
    [
        ("GetRun", b'{"runId": "nope"}', 404, "there is no run 'nope'"),
        ("GetRun", b'\xef\xbb\xbf{"runId": "nope"}\r\n', 404, "there is no run 'nope'"),
        ("Nope", b"{}", 404, "there is no method 'perdure.v1.RunService/Nope'"),
        ("Lease", b"{}", 404, "there is no method"),
        ("GetRun", b"{runId: 1}", 400, "the body is not valid JSON"),
        ("GetRun", b"[]", 400, "must be a JSON object"),
        ("GetRun", b"\xff\xfe{\0}\0", 400, "not UTF-8"),
        ("GetRun", b'{"run": "x"}', 400, 'has no field named "run"'),
        ("GetRun", b'{"runId": "a", "runId": "b"}', 400, "has the field 'runId' twice"),
        ("GetRun", b'{"runId": "\\ud800"}', 400, "surrogates not allowed"),
        ("GetRun", b'{"\\ud800": 1}', 400, "surrogates not allowed"),
        ("WaitRun", b'{"waitSeconds": [1]}', 400, "not a valid WaitRunRequest"),
        ("SignalRun", b'{"payloadJson": {"a": 1}}', 400, "takes JSON text, as a string"),
        ("GetRun", b"[" * 100_000, 400, "not valid JSON"),
        ("StartRuns", b'{"requests": [' + b"{}," * 60_000 + b"{}]}", 400, "over the limit of 50000"),
        ("GetRun", b" " * (9 * 2**20), 413, "over the limit of 8388608 bytes"),
    ],
    ids=range(16),
)
def test_a_bad_request_gets_its_status_and_a_reason(http, method, body, status, message):
    reply = http.post(
        f"{RUNS}/{method}", content=body, headers={"Content-Type": "application/json; charset=utf-8"}
    )
    assert reply.status_code == status
    assert message in reply.json()["message"]


def test_what_the_server_does_not_offer_is_unimplemented(http):
    unknown = http.post("/perdure.v1.RunService/Nothing", json={})
    compressed = http.post("/perdure.v1.RunService/ListRuns", json={}, headers={"Content-Encoding": "gzip"})
    assert [(each.status_code, each.json()["code"]) for each in (unknown, compressed)] == [
        (404, "unimplemented"),
        (501, "unimplemented"),
    ]


def test_a_number_that_no_float_can_hold_is_refused(http):
    assert http.post("/perdure.v1.RunService/GetResult", json={"waitSeconds": 10**400}).status_code == 400


def test_only_a_post_of_a_known_type_is_served(http):
    assert http.get(f"{RUNS}/ListRuns").headers["Allow"] == "POST"
    reply = http.post(f"{RUNS}/ListRuns", data={"a": "b"})
    assert (reply.status_code, "Content-Type: application/json" in reply.text) == (415, True)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://elsewhere.example"},
        {"Origin": "null"},
        {"Origin": "http://localhost:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "rebound.example"},
        {"X-Forwarded-For": "203.0.113.9"},
    ],
    ids=str,
)
def test_a_server_with_no_keys_refuses_other_sites_and_tunnels(cluster, http, headers):
    run = cluster.client.start(Pipeline("p").wait_for_signal("go", signal="go"))
    for method, path in [
        ("POST", f"{RUNS}/ListRuns"),
        ("POST", "/api/run/from-afar"),
        ("POST", "/api/entity/from-afar/k/add"),
        ("POST", f"/api/runs/{run.id}/signals/go"),
        ("GET", f"/api/runs/{run.id}"),
        ("GET", f"/api/runs/{run.id}/streams/output"),
    ]:
        reply = http.request(method, path, json={}, headers=headers)
        assert (reply.status_code, "Access-Control-Allow-Origin" in reply.headers) == (403, False), path
    assert (cluster.client.runs(name="from-afar"), run.view().status) == ([], "RUNNING")
