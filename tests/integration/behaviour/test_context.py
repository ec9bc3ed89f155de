import json
import threading
from datetime import date

import pytest

from perdure import Context, ErrorCode, Failure, InvalidRequest, Pipeline, Retry, workflow
from tests.support.cluster import stage_when
from tests.support.payloads import MORNING, Approved, Change, Declined, Money, picture
from tests.support.raw import refused, stage


def test_changes_reach_later_stages_and_the_view(cluster):
    @cluster.handler
    def change(ctx: Context):
        ctx.values["new"] = date(2030, 1, 2)
        ctx.values["nested"]["items"].append(2)
        del ctx.values["gone"]

    @cluster.handler
    def read(ctx: Context):
        return dict(ctx.values)

    values = {"nested": {"items": [1]}, "gone": 1}
    view = cluster.finish(
        Pipeline("p", values=values).stage("a", change).stage("b", read), values={"extra": None}
    )
    assert (
        view.values
        == view.stages["b"].output
        == {"new": "2030-01-02", "nested": {"items": [1, 2]}, "extra": None}
    )


def test_an_untouched_key_never_overwrites_another_branchs_write(cluster):
    reader_began, writer_done = threading.Event(), threading.Event()

    @cluster.handler
    def reader(ctx: Context):
        snapshot = dict(ctx.values)
        reader_began.set()
        writer_done.wait(30)
        ctx.values["both"] = "original"
        return snapshot == dict(ctx.values)

    @cluster.handler
    def writer(ctx: Context):
        reader_began.wait(30)
        ctx.values.update(only_read={"b": [2]}, both="writer's")

    pipeline = Pipeline("p", values={"only_read": {"a": [1.0, True]}, "both": "original"})
    run = cluster.start(pipeline.stage("writer", writer).stage("reader", reader, depends_on=[]))
    stage_when(run, "writer", "COMPLETED")
    writer_done.set()

    assert run.result(30) is True
    assert run.view().values == {"only_read": {"b": [2]}, "both": "original"}


def test_a_value_that_was_only_read_is_not_rewritten_in_pythons_spelling(cluster):
    @cluster.handler
    def read(ctx: Context):
        return len(ctx.values["exact"])

    exact = '{"n": 0.10000000000000000000001, "big": 1e999}'
    cluster.serve()
    cluster.raw.start(stage("a", "read"), stage("b"), values_json={"exact": exact})
    assert cluster.raw.lease().values_json == {"exact": exact}


@pytest.mark.parametrize(
    ("error", "applies"),
    [
        (Failure("no", code=ErrorCode.BUSINESS_REJECTED), True),
        (Failure("again"), True),
        (KeyError("bug"), False),
    ],
)
def test_only_a_final_raised_failure_applies_its_patch_and_a_retry_starts_clean(cluster, error, applies):
    seen = []

    @cluster.handler(retry=Retry(max_retries=1, interval=0))
    def fail(ctx: Context):
        seen.append(dict(ctx.values))
        ctx.values["by"] = ctx.attempt
        raise error

    view = cluster.finish(fail)
    assert seen == [{}] * len(seen)
    assert view.values == ({"by": len(seen)} if applies else {})


def test_get_converts_or_gives_none(cluster):
    @cluster.handler
    def read(ctx: Context):
        converted = [ctx.get("day", date).year, ctx.get("ids", list[int]), ctx.get("n")]
        return [*converted, ctx.get("absent", str), ctx.get("day", int), ctx.get("n", str)]

    run = cluster.start(read, values={"day": "2030-01-02", "ids": ["1", 2], "n": 5})
    assert run.result(10) == [2030, [1, 2], 5, None, None, None]


def test_get_gives_what_a_client_a_handler_or_a_workflow_wrote(cluster):
    annotation = tuple[Money, Change, Approved | Declined]
    sent, seen = (Money(cents=5), Change(At=MORNING), Declined("risk")), {}

    @cluster.handler
    def write(ctx: Context):
        ctx.values["handler"] = sent
        ctx.set_secret("handler's secret", sent)
        ctx.values["list"].append(sent)

    @cluster.handler
    def read(ctx: Context):
        seen.update(enumerate(ctx.get("list", list[annotation])))
        seen.update({key: ctx.get(key, annotation) for key in ctx.values if key != "list"})

    @cluster.app.workflow
    async def flow():
        workflow.values.update(workflow=sent, copy=workflow.values["client"])
        await write()
        await read()

    run = cluster.start(flow, values={"client": sent, "list": [sent]}, secrets={"secret": sent})
    run.result(30)
    assert len(seen) == 8
    assert {key: picture(value) for key, value in seen.items()} == dict.fromkeys(seen, picture(sent))
    assert run.wait(10).values["workflow"][0] == {"cents": 500}


def test_hints_outlast_a_restart_and_go_with_a_write_that_has_none(own_cluster):
    values = {"plain": {"a": ["b"]}, "kept": MORNING, "rewritten": MORNING}
    pipeline = Pipeline("p").stage("a", "h").stage("b", "h").stage("c", "h")
    cluster = own_cluster()
    cluster.start(pipeline, values=values)
    task = cluster.raw.lease()
    assert sorted(task.values_hints) == ["kept", "rewritten"]

    cluster.raw.succeed(task, patch={"values_json": {"rewritten": task.values_json["rewritten"]}})
    cluster.raw.succeed(task := cluster.raw.lease())
    assert list(task.values_hints) == ["kept"]
    cluster.server.kill()
    cluster.server.start()
    assert cluster.raw.lease().values_hints == task.values_hints


def test_hints_have_room_of_their_own_in_a_full_context(cluster):
    values = {"a": json.dumps("x" * (2**20 - 7))}
    cluster.raw.start(stage("s", "nobody"), values_json=values, values_hints={"a": "h" * 16_000})
    with refused("INVALID_ARGUMENT", "the context, with its hints, is"):
        cluster.raw.start(stage("s", "nobody"), values_json=values, values_hints={"a": "h" * 17_000})
    with refused("INVALID_ARGUMENT", "printable ASCII"):
        cluster.raw.start(stage("s", "nobody"), values_json={"a": "1"}, values_hints={"a": "\0"})


def test_a_context_over_its_limit_is_refused_at_the_start_and_fails_the_stage_later(cluster):
    half = "x" * 600_000
    with pytest.raises(InvalidRequest, match=r"the context is 1200014 bytes, over the limit of 1048576"):
        cluster.start("h", values={"a": half, "b": half})

    run = cluster.start("h", values={"a": half})
    assert (
        cluster.raw.succeed(cluster.raw.lease(), patch={"values_json": {"b": json.dumps(half)}}) == "INVALID"
    )
    view = run.wait(10)
    assert (view.error.code, list(view.values)) == ("PAYLOAD_TOO_LARGE", ["a"])

    run = cluster.start("h", values={"a": half})
    cluster.raw.succeed(cluster.raw.lease(), patch={"values_json": {"b": json.dumps(half)}, "deleted": ["a"]})
    assert list(run.wait(10).values) == ["b"]


def test_labels_classify_runs_and_stages(cluster):
    tag = str(cluster.folder)
    eu = cluster.start(
        Pipeline("p", labels={"test": tag}).stage("a", "h", labels={"k": "v"}), labels={"shop": "eu"}
    )
    us = cluster.start("h", labels={"test": tag, "shop": "us"})

    assert [run.id for run in cluster.client.runs(labels={"test": tag})] == [us.id, eu.id]
    assert [run.id for run in cluster.client.runs(labels={"test": tag, "shop": "eu"})] == [eu.id]
    assert (eu.view().labels, eu.view().stages["a"].labels) == ({"test": tag, "shop": "eu"}, {"k": "v"})
    assert tag not in str(cluster.raw.lease())


def test_an_event_is_a_flagged_stage_with_the_usual_retries_and_no_input(cluster):
    @cluster.handler(retry=Retry(interval=0))
    def announce(ctx: Context):
        if ctx.attempt == 1:
            raise ConnectionError
        return ctx.values["order"]

    view = cluster.finish(Pipeline("p", values={"order": 1}).stage("a", announce).event("told", announce))
    assert [(each.is_event, each.retry_count) for each in view.stages.values()] == [(False, 1), (True, 1)]

    alone = cluster.client.start_event("shipped", announce, values={"order": 42})
    assert alone.result(10) == 42
    assert alone.view().stages["shipped"].is_event

    with refused("INVALID_ARGUMENT", "stage 'e': input: an event takes none"):
        cluster.raw.start(stage("e", event=True, input_json="1"))
