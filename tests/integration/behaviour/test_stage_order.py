import pytest

from perdure import Context, InvalidRequest, Pipeline, RunFailed, Stage
from tests.support.cluster import statuses
from tests.support.raw import outputs


def pipeline_of(*stages, **options):
    return Pipeline("p", **options).add(*stages)


def test_a_stage_with_no_depends_on_waits_for_every_stage_before_it(cluster):
    raw = cluster.raw
    cluster.start(pipeline_of(Stage("a", "h"), Stage("b", "h", depends_on=[]), Stage("c", "h")))

    roots = raw.ready()
    assert roots.keys() == {"a", "b"}
    raw.succeed(roots["b"], "from b")
    assert raw.ready() == {}

    raw.succeed(roots["a"], "from a")
    last = raw.ready()["c"]
    assert outputs(last) == {"a": "from a", "b": "from b"}
    assert last.input_json == ""


def test_a_stage_with_no_depends_on_gets_the_last_output_of_each_branch_that_it_joins(cluster):
    raw = cluster.raw
    roots = [Stage(name, "h", depends_on=[]) for name in ("one", "ten", "hundred")]
    cluster.start(pipeline_of(*roots, Stage("thousand", "h", depends_on=["ten"]), Stage("total", "h")))

    for name, task in raw.ready().items():
        raw.succeed(task, {"one": 1, "ten": 10, "hundred": 100}[name])
    raw.succeed(raw.lease(), 1000)
    assert outputs(raw.lease()) == {"one": 1, "hundred": 100, "thousand": 1000}


def test_depends_on_may_name_a_later_stage(cluster):
    raw = cluster.raw
    run = cluster.start(pipeline_of(Stage("a", "h", depends_on=["b"]), Stage("b", "h", depends_on=[])))

    raw.succeed(raw.ready()["b"], 1)
    raw.succeed(raw.ready()["a"], 2)
    assert run.result(10) == 1


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([Stage("a", "h"), Stage("a", "h")], "stage 'a': the name is already taken"),
        ([Stage("a", "h", depends_on=["ghost"])], "stage 'a': depends_on names no stage 'ghost'"),
        ([Stage("a", "h", depends_on=["a"])], "cycle: 'a' -> 'a'"),
        ([Stage("a", "h", depends_on=["b"]), Stage("b", "h", depends_on=["a"])], "cycle: 'a' -> 'b' -> 'a'"),
        ([Stage("a", "h", depends_on=["b"]), Stage("b", "h")], "cycle: 'a' -> 'b' -> 'a'"),
        ([Stage("a", "h"), Stage("b", "")], "stage 'b': handler must not be blank"),
        ([Stage("a", "h"), Stage("", "h")], "stage at index 1: name must not be blank"),
        ([Stage("a", "h", timeout=-1)], "stage 'a': timeout must be more than 0"),
        ([Stage("a", "h", progress_timeout=float("nan"))], "stage 'a': progress_timeout must be"),
        ([], "a pipeline needs at least one"),
    ],
)
def test_a_bad_pipeline_is_refused_whole(cluster, stages, message):
    with pytest.raises(InvalidRequest, match=message):
        cluster.start(Pipeline("never-stored").add(*stages))

    assert cluster.client.runs(name="never-stored") == []
    assert cluster.raw.ready() == {}


def test_a_failure_ends_what_depends_on_it_at_once_and_other_branches_go_on(cluster):
    raw = cluster.raw
    run = cluster.start(
        Pipeline("p")
        .stage("bad", "h")
        .stage("other", "h", depends_on=[])
        .stage("join", "h", depends_on=["bad", "other"])
        .stage("after-other", "h", depends_on=["other"])
        .stage("last", "h")
    )
    tasks = raw.ready()
    raw.fail(tasks["bad"], message="it broke")

    view = run.view()
    assert view.status == "RUNNING"
    assert statuses(view)["join"] == statuses(view)["last"] == "UPSTREAM_FAILED"

    raw.succeed(tasks["other"])
    raw.succeed(raw.ready()["after-other"])
    with pytest.raises(RunFailed, match="failed at stage 'bad' with BROKEN: it broke") as caught:
        run.result(10)
    assert (caught.value.stage, caught.value.code) == ("bad", "BROKEN")


def test_run_if_failed_waits_for_work_still_going_on_and_is_not_inherited(cluster):
    raw = cluster.raw
    run = cluster.start(
        Pipeline("p")
        .stage("bad", "h")
        .stage("slow", "h", depends_on=[])
        .stage("join", "h")
        .stage("clean-up", "h", run_if_failed=True)
        .stage("report", "h")
    )
    tasks = raw.ready()
    raw.fail(tasks["bad"])
    assert raw.ready() == {}
    assert run.view().stages["clean-up"].waiting_on == "waiting for the stages before 'join'"

    raw.succeed(tasks["slow"])
    raw.succeed(raw.ready()["clean-up"])

    view = run.wait(10)
    assert view.status == "FAILED"
    assert (statuses(view)["clean-up"], statuses(view)["report"]) == ("COMPLETED", "UPSTREAM_FAILED")


def test_continue_on_failure_satisfies_dependents_but_the_run_still_fails(cluster):
    raw = cluster.raw
    run = cluster.start(Pipeline("p").stage("optional", "h", continue_on_failure=True).stage("next", "h"))

    raw.fail(raw.lease())
    following = raw.lease()
    assert outputs(following) == {}
    raw.succeed(following)

    view = run.wait(10)
    assert (view.status, statuses(view)) == ("FAILED", {"optional": "FAILED", "next": "COMPLETED"})


def test_the_result_is_the_output_of_the_named_stage_or_else_the_last(cluster):
    @cluster.handler
    def name(ctx: Context):
        if ctx.stage == "b":
            ctx.append(Stage("appended", name))
        return ctx.stage

    stages = [Stage("a", name), Stage("b", name)]
    assert cluster.start(pipeline_of(*stages)).result(10) == "b"
    assert cluster.start(pipeline_of(*stages, result="a")).result(10) == "a"
    with pytest.raises(InvalidRequest, match="result names no stage 'z'"):
        cluster.start(pipeline_of(*stages, result="z"))


def test_a_stage_of_higher_priority_is_leased_first(cluster):
    cluster.start(Pipeline("p").stage("plain", "h").stage("low", "h", depends_on=[], priority=-(2**31)))
    cluster.start(Pipeline("p").stage("urgent", "h"), priority=2**31 - 1)

    assert [cluster.raw.lease().stage for _ in range(3)] == ["urgent", "plain", "low"]


@pytest.mark.slow
def test_a_wide_fan_out_is_reduced_through_paged_outputs(cluster):
    width = 3_000

    @cluster.handler
    def split(ctx: Context):
        ctx.append(Stage(f"part-{n}", part, n, depends_on=[]) for n in range(width))

    @cluster.handler
    async def part(n: int):
        return [n, "x" * 2_000]

    @cluster.handler
    async def add_up(ctx: Context):
        return sum(output[0] for output in ctx.outputs.values() if output)

    @cluster.handler
    def count(ctx: Context):
        return len(ctx.outputs)

    pipeline = (
        Pipeline("p").stage("split", split).stage("count", count).stage("sum", add_up, depends_on=["split"])
    )
    view = cluster.finish(pipeline)
    assert (view.stages["sum"].output, view.stages["count"].output) == (sum(range(width)), width + 1)
    assert len(view.stages) == width + 3


def test_every_open_stage_says_what_it_waits_for(cluster):
    raw = cluster.raw
    run = cluster.start(
        Pipeline("p").stage("a", "nobody-serves-this").stage("b", "h", depends_on=[]).stage("c", "h")
    )
    raw.lease()

    view = run.view()
    assert view.stages["a"].waiting_on == "no worker serves handler 'nobody-serves-this'"
    assert view.stages["b"].waiting_on.startswith("running on worker 'raw', leased until ")
    assert view.stages["c"].waiting_on == "waiting for stage 'a' and stage 'b'"
    assert view.waiting_on == "stage 'a': no worker serves handler 'nobody-serves-this'"

    queued = cluster.start("h")
    assert queued.view().waiting_on == "stage 'h': waiting for a free worker that serves handler 'h'"
