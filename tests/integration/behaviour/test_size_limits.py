import json
import threading

import pytest
from pydantic import BaseModel, Field

from perdure import BatchError, Context, InvalidRequest, NotFound, Pipeline, Retry, Stage
from perdure.v1 import run_service_pb2
from perdure.v1 import worker_service_pb2 as wire
from tests.support.cluster import statuses
from tests.support.raw import refused, stage

MIB = 2**20


class Aliased(BaseModel):
    order_id: int = Field(alias="orderId")


def text_of(size):
    """A string whose JSON has this many bytes."""
    return "x" * (size - 2)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    "payload",
    [
        "nul \0 \u2028 😀 \\u0000 \uffff",
        {"\0": "é"},
        2**200,
        -0.1,
        1e308,
        nested(100),
        "",
        False,
        text_of(2 * MIB),
    ],
    ids=lambda payload: ascii(payload)[:20],
)
def test_a_payload_comes_back_equal(cluster, payload):
    @cluster.handler
    def echo(given):
        return given

    run = cluster.start(echo, payload)
    assert run.result(30) == payload
    shown = run.view().stages["echo"]
    assert shown.input == shown.output == payload


def test_an_aliased_field_travels_under_its_alias(cluster):
    @cluster.handler
    def echo(given: Aliased) -> Aliased:
        return given

    run = cluster.start(echo, Aliased(orderId=7))
    assert run.result(10) == Aliased(orderId=7)
    assert run.view().stages["echo"].input == {"orderId": 7}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input_json": "{not json"}, "stage 'a': input is not valid JSON: Expecting property name"),
        ({"input_json": "NaN"}, "NaN is not a JSON number"),
        ({"input_json": '"\0"'}, "Invalid control character"),
        (
            {"input_json": json.dumps(text_of(2 * MIB + 1))},
            "input is 2097153 bytes, over the limit of 2097152",
        ),
        ({"input_json": json.dumps(nested(101))}, "input is nested 101 deep, over the limit of 100"),
        ({"input_json": "[" * 500_000}, "deeper than the limit of 100"),
        ({"name": "n" * 256}, "name has 256 characters, over the limit of 255"),
        ({"name": "😀" * 100_000}, "name has 100000 characters"),
        ({"handler": "a\nb"}, "handler has a control character"),
        ({"labels": {"k": "\x1b[2J"}}, "labels['k'] has a control character"),
        ({"labels": {str(n): "" for n in range(65)}}, "labels: 65 is over the limit of 64"),
        ({"depends_on": [1]}, "depends_on must hold stage names"),
        ({"retry": {"max_retries": -1}}, "retry.max_retries must be at least 0"),
        ({"timeout_seconds": float("inf")}, "timeout must be"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_stage_past_a_limit_is_refused_with_the_limit_and_the_size(cluster, fields, message):
    with refused("INVALID_ARGUMENT", message):
        cluster.raw.start({**stage("a"), **fields})


def test_names_and_labels_at_their_limits_are_stored(cluster):
    name = "😀" * 255
    labels = {f"{n:02}" + name[2:]: name for n in range(64)}
    run = cluster.start(Pipeline(name, labels=labels).stage(name, name, labels=labels), idempotency_key=name)

    (listed,) = cluster.client.runs(name=name, labels=labels)
    assert (listed.id, listed.labels) == (run.id, labels)
    assert cluster.raw.lease(name).stage == name


def test_too_many_stages_and_too_large_a_request_are_refused(cluster):
    with refused("INVALID_ARGUMENT", "stages in the run: 100001 is over the limit of 100000"):
        cluster.raw.start(*[stage("a")] * 100_001)

    heavy = Pipeline("p").add(*(Stage(f"s{n}", "h", text_of(2 * MIB)) for n in range(17)))
    with pytest.raises(InvalidRequest, match=r"the request is \d+ bytes, over the limit of 33554432"):
        cluster.start(heavy)


@pytest.mark.slow
def test_one_oversized_output_fails_alone_and_forty_large_ones_complete(cluster):
    together = threading.Barrier(40)

    @cluster.handler(retry=Retry(interval=0))
    def produce(size: int):
        if size == MIB:
            together.wait(60)
        return text_of(size)

    @cluster.handler
    def weigh(ctx: Context):
        assert len(ctx.outputs["s39"]) == len(ctx.outputs["s3"]) == MIB - 2
        assert "ghost" not in ctx.outputs
        return sum(map(len, ctx.outputs.values()))

    oversized = cluster.finish(produce, 3 * MIB).stages["produce"]
    assert (oversized.error.code, len(oversized.attempts)) == ("PAYLOAD_TOO_LARGE", 1)
    assert "3145728 bytes, over the limit of 2097152" in oversized.error.message

    parts = [Stage(f"s{n}", produce, MIB, depends_on=[]) for n in range(40)]
    view = cluster.finish(
        Pipeline("p").add(*parts).stage("weigh", weigh, depends_on=[each.name for each in parts])
    )
    assert view.stages["weigh"].output == 40 * (MIB - 2)
    assert all(view.stages[each.name].output == text_of(MIB) for each in parts)


@pytest.mark.slow
def test_the_largest_task_fits_in_a_default_grpc_reply(cluster):
    raw = cluster.raw
    values = {f"{n:05x}": "0" for n in range(104_000)}
    largest = json.dumps(text_of(2 * MIB))
    heavy = [stage(name, input_json=largest, depends_on=["source"]) for name in ("b", "c")]
    raw.start(stage("source"), *heavy, values_json=values)
    raw.report(raw.lease(), success={"output_json": largest})

    (task,) = raw.lease_all()
    raw.report(task, released={}, notes={"progress_json": json.dumps(text_of(256 * 1024))})
    tasks = [*raw.lease_all(), *raw.lease_all()]

    assert [(len(each.values_json), len(each.outputs)) for each in tasks] == [(104_000, 0)] * 2
    page = raw.work.ReadTask(
        wire.ReadTaskRequest(lease_token=tasks[0].lease_token, page_token=tasks[0].next_page_token)
    )
    assert (page.outputs[0].output_json, page.next_page_token) == (largest, "")


def test_one_bad_result_never_fails_its_batch(cluster):
    run = cluster.start(Pipeline("p").add(*(Stage(name, "h", depends_on=[]) for name in "abcdef")))
    token = {name: task.lease_token for name, task in cluster.raw.ready().items()}
    odd_failure = {
        "code": "\0" * 999,
        "message": "\0" * MIB,
        "details_json": "{",
        "retry_after_seconds": float("nan"),
    }
    results = [
        {"lease_token": token["a"], "success": {"output_json": "{"}},
        {"lease_token": token["b"]},
        {
            "lease_token": token["c"],
            "success": {},
            "patch": {"values_json": {"\0": "1"}, "secrets_json": {"s": "\0"}},
        },
        {"lease_token": token["d"], "success": {}, "notes": {"progress_json": "nope"}},
        {"lease_token": "junk", "success": {}},
        {"lease_token": token["e"], "failure": odd_failure, "patch": {"deleted": ["\0"]}},
        {
            "lease_token": token["f"],
            "success": {},
            "notes": {"logs": [{"level": 99, "time": {"seconds": 2**60}}]},
        },
    ]

    answers = cluster.raw.work.ReportResults(wire.ReportResultsRequest(results=results)).answers
    assert [each.verdict for each in answers] == [wire.VERDICT_INVALID] * 4 + [wire.VERDICT_FENCED] + [
        wire.VERDICT_ACCEPTED
    ] * 2
    assert "output is not valid JSON" in answers[0].message
    assert list(statuses(run.wait(10)).values()) == ["FAILED"] * 5 + ["COMPLETED"]
    assert len(run.logs()) == 1


@pytest.mark.slow
def test_start_many_splits_its_batch_and_one_bad_pipeline_fails_alone(cluster):
    name = str(cluster.folder)
    large = [Pipeline(name).stage("a", "h", text_of(2 * MIB)) for _ in range(18)]
    small = [Pipeline(name).stage("a", "h", n) for n in range(1_100)]

    with pytest.raises(
        BatchError, match=r"1 of 1119 pipelines were refused.*index 18.*at least one"
    ) as caught:
        cluster.client.start_many([*large, Pipeline(name), *small])

    runs = caught.value.runs
    assert (runs[18], list(caught.value.errors)) == (None, [18])
    assert [each.id for each in cluster.client.runs(name=name)] == [run.id for run in reversed(runs) if run]
    assert runs[-1].view().stages["a"].input == 1_099
    while tasks := cluster.raw.lease_all():
        results = [{"lease_token": task.lease_token, "success": {}} for task in tasks]
        cluster.raw.work.ReportResults(wire.ReportResultsRequest(results=results))


def test_an_unknown_run_is_not_found(cluster):
    with pytest.raises(NotFound, match="there is no run 'nope'"):
        cluster.client.get_run("nope")

    for run_id in ("", "\0", "é" * 100_000):
        with refused("NOT_FOUND", "there is no run"):
            cluster.raw.runs.GetRun(run_service_pb2.GetRunRequest(run_id=run_id))
        with refused("NOT_FOUND", "there is no run"):
            cluster.raw.runs.CancelRun(run_service_pb2.CancelRunRequest(run_id=run_id))
