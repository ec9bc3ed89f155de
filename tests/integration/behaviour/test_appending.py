import threading

import pytest

from perdure import Context, Failure, Pipeline, Retry, Stage
from tests.support.cluster import stage_when, statuses
from tests.support.raw import outputs, refused, stage


def test_appended_stages_run_in_sequence_before_whatever_waited_for_the_appender(cluster):
    raw = cluster.raw
    run = cluster.start(Pipeline("p").stage("a", "h").stage("z", "h"))
    raw.succeed(raw.lease(), "A", append=[stage("b"), stage("c")])
    assert run.view().stages["z"].waiting_on == "waiting for the stages that 'a' appended"

    (b,) = raw.ready().values()
    assert (b.stage, outputs(b)) == ("b", {"a": "A"})
    raw.succeed(b, "B", append=[stage("b2", depends_on=["b", "a"])])

    (b2,) = raw.ready().values()
    assert outputs(b2) == {"b": "B", "a": "A"}
    raw.succeed(b2, "B2")

    (c,) = raw.ready().values()
    assert outputs(c) == {"b": "B", "b2": "B2"}
    raw.succeed(c, "C")

    assert outputs(raw.ready()["z"]) == {"a": "A", "b": "B", "b2": "B2", "c": "C"}
    assert [(name, each.appended_by) for name, each in run.view().stages.items()] == [
        ("a", None),
        ("z", None),
        ("b", "a"),
        ("c", "a"),
        ("b2", "b"),
    ]


def test_what_waits_for_the_appender_fails_with_its_appends(cluster):
    raw = cluster.raw
    run = cluster.start(Pipeline("p").stage("a", "h", continue_on_failure=True).stage("z", "h"))
    raw.succeed(raw.lease(), append=[stage("b")])
    raw.fail(raw.lease())

    assert statuses(run.wait(10)) == {"a": "COMPLETED", "z": "UPSTREAM_FAILED", "b": "FAILED"}


def test_a_handler_that_appends_then_fails_and_is_retried_leaves_the_stages_once(cluster):
    @cluster.handler(retry=Retry(interval=0))
    def flaky(ctx: Context):
        ctx.append(Stage("appended", leaf), Stage(f"by-attempt-{ctx.attempt}", leaf))
        if ctx.attempt < 3:
            raise Failure("not yet")

    @cluster.handler
    def leaf(): ...

    assert list(cluster.finish(flaky).stages) == ["flaky", "appended", "by-attempt-3"]


@pytest.mark.parametrize(
    ("appended", "message"),
    [
        ([stage("ok"), stage("other")], "'other': the name is already taken"),
        ([stage("x", depends_on=["y"]), stage("y")], "cycle"),
        ([stage("x", depends_on=["other"])], "'other', which has not ended"),
        ([stage("x", input_json='"' + "x" * 2**21 + '"')], "over the limit"),
    ],
)
def test_an_invalid_append_fails_the_appender_and_applies_nothing(cluster, appended, message):
    run = cluster.start(
        Pipeline("p").stage("a", "h", retry=Retry()).stage("other", "unserved", depends_on=[])
    )
    patch = {"values_json": {"key": "1"}}
    assert cluster.raw.succeed(cluster.raw.lease(), append=appended, patch=patch) == "INVALID"

    view = run.view()
    assert statuses(view) == {"a": "FAILED", "other": "READY"}
    assert view.stages["a"].error.code == "VALIDATION_ERROR"
    assert message in view.stages["a"].error.message
    assert view.values == {}


def test_depending_on_an_ended_stage_waits_for_its_appends_unless_that_makes_a_cycle(cluster):
    raw = cluster.raw
    run = cluster.start(Pipeline("p").stage("a", "h").stage("b", "h", depends_on=[]))
    roots = raw.ready()
    raw.succeed(roots["a"], append=[stage("a1")])
    raw.succeed(roots["b"], append=[stage("b1", depends_on=["a"])])

    (a1,) = raw.ready().values()
    assert raw.succeed(a1, append=[stage("a2", depends_on=["b"])]) == "INVALID"

    view = run.wait(10)
    assert "cycle" in view.stages["a1"].error.message
    assert view.stages["b1"].status == "UPSTREAM_FAILED"


def test_spawned_stages_start_while_the_handler_runs_and_count_as_appended(cluster):
    child_ran = threading.Event()

    @cluster.handler
    def parent(ctx: Context):
        ctx.spawn(Stage("child", child))
        assert child_ran.wait(30)
        ctx.append(Stage("appended", read))
        return "parent"

    @cluster.handler
    def child(ctx: Context):
        child_ran.set()
        return dict(ctx.outputs)

    @cluster.handler
    def read(ctx: Context):
        return dict(ctx.outputs)

    run = cluster.start(Pipeline("p").stage("parent", parent).stage("after", read))
    assert run.result(30) == {"parent": "parent", "child": {}, "appended": {"child": {}}}


def test_a_retried_attempt_spawns_no_duplicates(cluster):
    raw = cluster.raw
    run = cluster.start(Pipeline("p").stage("a", "h", retry=Retry(interval=0)))
    first = raw.lease()
    assert raw.spawn(first, stage("s", "other", input_json='{"x":1,"y":2}')) == 1
    raw.fail(first)

    second = raw.lease()
    assert raw.spawn(second, stage("s", "other", input_json='{"y": 2, "x": 1}'), stage("t", "other")) == 1
    with refused("INVALID_ARGUMENT", "'s': it was spawned earlier, with a different definition"):
        raw.spawn(second, stage("s", "other", input_json="3"))
    with refused("FAILED_PRECONDITION", "superseded"):
        raw.spawn(first, stage("from-the-old-attempt"))

    assert statuses(run.view()) == {"a": "RUNNING", "s": "READY", "t": "PENDING"}


@pytest.mark.parametrize(("may_fail", "then"), [(False, "UPSTREAM_FAILED"), (True, "READY")])
def test_spawned_stages_are_cancelled_when_the_spawner_finally_fails(cluster, may_fail, then):
    raw = cluster.raw
    run = cluster.start(Pipeline("p").stage("a", "h", continue_on_failure=may_fail).stage("z", "h"))
    parent = raw.lease()
    raw.spawn(parent, stage("done"), stage("running"), stage("pending"))
    raw.succeed(raw.lease())
    running = raw.lease()

    raw.fail(parent)
    assert raw.succeed(running) == "FENCED"
    assert statuses(run.view()) == {
        "a": "FAILED",
        "z": then,
        "done": "COMPLETED",
        "running": "CANCELLED",
        "pending": "CANCELLED",
    }


@pytest.mark.parametrize("returns_at_once", [False, True])
def test_an_invalid_spawn_fails_the_spawner(cluster, returns_at_once):
    @cluster.handler(retry=Retry(interval=0))
    def parent(ctx: Context):
        ctx.log.info("about to spawn")
        ctx.spawn(Stage("parent", "h"))
        if not returns_at_once:
            ctx.cancellation.wait(60)

    run = cluster.start(parent)
    failed = stage_when(run, "parent", "FAILED")
    assert (failed.error.code, len(failed.attempts)) == ("VALIDATION_ERROR", 1)
    assert "already taken" in failed.error.message
    assert [line.message for line in run.logs()] == ["about to spawn"]


@pytest.mark.slow
def test_a_long_chain_of_appends_completes(cluster):
    depth = 1_100

    @cluster.handler
    async def page(n: int, ctx: Context):
        if n < depth:
            ctx.append(Stage(f"page-{n + 1}", page, n + 1))
        return n

    @cluster.handler
    def total(ctx: Context):
        return sum(ctx.outputs.values())

    run = cluster.start(Pipeline("p").stage("page-1", page, 1).stage("total", total))
    assert run.result(150) == depth * (depth + 1) // 2


def test_a_spawn_may_not_depend_on_a_later_one_however_soon_that_follows(cluster):
    @cluster.handler
    async def parent(ctx: Context):
        ctx.spawn(Stage("x", "h", depends_on=["y"]))
        ctx.spawn(Stage("y", "h", depends_on=[]))

    assert "names no stage 'y'" in cluster.finish(parent).error.message
