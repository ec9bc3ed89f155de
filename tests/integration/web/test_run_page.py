"""What a run's page says about the run's outcome and its waits, and about what a person has just done."""

import json
import re

import pytest

from perdure import Failure, Pipeline, Stage
from tests.support.web import get, post


def lead(cluster, run):
    return get(cluster.server, f"/runs/{run.id}").text.partition("Graph")[0]


def completed_with(cluster, output):
    run = cluster.start(Pipeline("p", secrets={"s": "s3cret"}).sleep("first", 0).stage("last", "h"))
    task = cluster.raw.lease()
    assert "Result" not in lead(cluster, run)
    cluster.raw.succeed(task, output)
    return run


def test_a_completed_run_shows_its_result_with_secrets_masked(cluster):
    run = completed_with(cluster, {"token": "s3cret"})
    assert 'Result { "token": "[REDACTED]" }' in lead(cluster, run)


def test_a_large_result_is_linked(cluster):
    page = get(cluster.server, f"/runs/{completed_with(cluster, ['x' * 200_000, 's3cret']).id}")
    assert len(page.html) < 50_000
    assert json.loads(get(cluster.server, page.link(">Open the result")).html)[1] == "[REDACTED]"


def test_a_run_whose_last_stage_was_skipped_has_null_as_its_result(cluster):
    run = cluster.start(Pipeline("p").approval("ok"))
    run.skip("ok")
    assert "Result null" in lead(cluster, run)


@pytest.mark.parametrize(("ending", "shown"), [("own", []), ("again", ["step"]), ("later", ["step#2"])])
def test_a_failed_workflow_is_shown_only_with_the_step_whose_error_it_has(cluster, ending, shown):
    @cluster.handler(retry=None)
    def step(message: str):
        raise Failure(message)

    @cluster.app.workflow
    async def flow():
        errors = []
        for message in ("first", "second"):
            try:
                await step(message)
            except Failure as error:
                errors.append(error)
        raise {"own": Failure("its own"), "again": errors[0], "later": errors[1]}[ending]

    run = cluster.start(flow)
    run.wait(60)
    assert re.findall(r"(step\S*) Failed", lead(cluster, run)) == shown


def test_the_approvals_that_are_not_shown_are_counted_and_linked(cluster):
    run = cluster.start(Pipeline("p").add(*(Stage.approval(f"g{n}", depends_on=[]) for n in range(4))))
    page = get(cluster.server, f"/runs/{run.id}")
    assert "Waiting for approval 2 more stages" in page.text
    listed = get(cluster.server, page.link(">List all 4").partition("#")[0])
    assert len(re.findall('<li id="stage-', listed.html)) == 4


def test_the_graph_says_which_steps_are_a_childs(cluster):
    @cluster.handler
    def step():
        pass

    @cluster.app.workflow
    async def child():
        await step()

    @cluster.app.workflow
    async def flow():
        await child()
        await step()

    run = cluster.start(flow)
    run.wait(60)
    boxes = re.findall('<a id="node-.*?</a>', get(cluster.server, f"/runs/{run.id}").html, re.DOTALL)
    assert [">in child<" in box for box in boxes] == [False, False, True, False]


@pytest.mark.parametrize(("awaited", "query"), [("paid", ""), ("paid ", "?stage=0")])
def test_spaces_around_a_typed_signal_name_do_not_make_it_another_signal(cluster, awaited, query):
    run = cluster.start(Pipeline("p").wait_for_signal("wait", signal=awaited))
    reply = post(cluster.server, f"/runs/{run.id}/signal{query}", name=" paid ")
    assert "The signal was delivered." in get(cluster.server, reply.headers["Location"]).text
    assert run.result(60) is None


@pytest.mark.parametrize(("action", "verb"), [("approve", "approved"), ("reject", "rejected")])
def test_a_second_person_to_decide_is_told_that_nothing_was_recorded(cluster, action, verb):
    def decide(by):
        reply = post(cluster.server, f"/runs/{run.id}/{action}?stage=1", by=by, note="so")
        return get(cluster.server, reply.headers["Location"])

    run = cluster.start(Pipeline("p").sleep("z", 600).approval("ok", depends_on=[]))
    assert f"{verb.capitalize()}." in decide("ada").text

    second = decide("bob")
    assert f"had already been {verb}, so nothing more was recorded" in second.text
    assert f"{verb.capitalize()}." not in second.text
    assert "ada" in get(cluster.server, second.link(">See who decided")).text
