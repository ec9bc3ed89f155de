"""What a run's page says about the run's outcome and its waits, and about what a person has just done."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date
from typing import Literal

import pytest

from lib.processes import wait_until
from perdure import Failure, Pipeline, Stage, Worker, workflow
from perdure._util.background import in_background
from tests.support.cluster import stage_when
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


def test_of_two_people_who_decide_at_once_exactly_one_is_told_that_it_was_recorded(cluster):
    def decide(run, by):
        together.wait()
        reply = post(cluster.server, f"/runs/{run.id}/approve?stage=0", by=by)
        return "Approved." in get(cluster.server, reply.headers["Location"]).text

    together = threading.Barrier(2)
    with ThreadPoolExecutor(2) as threads:
        for _ in range(5):
            run = cluster.start(Pipeline("p").approval("check").sleep("later", 3600))
            told = dict(zip(["ada", "bo"], threads.map(decide, [run, run], ["ada", "bo"]), strict=True))
            assert [by for by in told if told[by]] == [run.view().stages["check"].decision.by]


@pytest.mark.parametrize("in_workflow", [False, True])
def test_earlier_decisions_stay_visible_after_a_rerun(cluster, in_workflow):
    @cluster.app.workflow
    async def reviewed() -> None:
        await workflow.approval("check")

    run = cluster.start(reviewed if in_workflow else Pipeline("p").approval("check"), secrets={"s": "s3cret"})
    for number in range(12):
        stage_when(run, "check", "WAITING_FOR_APPROVAL")
        run.reject("check", f"no {number} s3cret", by="ada")
        run.wait(30)
        run.rerun()

    waiting = stage_when(run, "check", "WAITING_FOR_APPROVAL")
    assert [each.reason for each in waiting.earlier_decisions] == [f"no {n} [REDACTED]" for n in range(2, 12)]
    assert re.search(r"Rejected before by ada, [\w ]+ : no 11 \[REDACTED]", lead(cluster, run))

    run.approve("check", by="bo")
    position = re.search(
        r'href="([^"]*/stages/\d+)"[^>]*>\s*check<', get(cluster.server, f"/runs/{run.id}").html
    )[1]
    assert re.search("Approved by bo.*Rejected before by ada", get(cluster.server, position).text)


@dataclass
class Line:
    sku: str
    count: int = 5


@dataclass
class Payment:
    kind: Literal["card", "cash"]
    lines: list[Line]
    paid_on: date | None
    token: str = "a default"


@pytest.mark.parametrize("wait", ["wait_for_signal", "receive"])
def test_a_signals_form_shows_the_shape_that_the_wait_expects(cluster, wait):
    @cluster.app.workflow
    async def paid() -> None:
        await getattr(workflow, wait)("payment", Payment)

    run = cluster.start(paid)
    stage_when(run, "payment", "WAITING_FOR_SIGNAL")
    example = (
        get(cluster.server, f"/runs/{run.id}/signal?stage=1")
        .text.partition("this shape: ")[2]
        .partition(" It ")[0]
    )
    assert json.loads(example) == {
        "kind": "card",
        "lines": [{"sku": "", "count": 0}],
        "paid_on": "2030-01-31",
        "token": "",
    }

    post(cluster.server, f"/runs/{run.id}/signal?stage=1", name="payment", payload=example)
    assert run.wait(30).status == "COMPLETED"


def test_an_error_that_came_through_a_child_is_shown_with_the_step_that_raised_it(cluster):
    @cluster.handler(retry=None)
    def step():
        raise Failure("no")

    @cluster.app.workflow
    async def child():
        await step()

    @cluster.app.workflow
    async def flow():
        await child()

    run = cluster.start(flow)
    run.wait(60)
    assert re.findall(r"(\w+) Failed HANDLER_FAILED", lead(cluster, run)) == ["flow", "step"]


def test_a_rejected_run_says_who_rejected_it(cluster):
    @cluster.app.workflow
    async def flow():
        await workflow.approval("ok")

    for run in (cluster.start(flow), cluster.start(Pipeline("p").approval("ok"))):
        stage_when(run, "ok", "WAITING_FOR_APPROVAL")
        run.reject("ok", by="ann", reason="too dear")
        run.wait(60)
        assert "Outcome Stage 'ok' was rejected by ann" in lead(cluster, run)


def test_the_worker_to_start_is_named_with_the_version_that_the_run_needs(cluster):
    @cluster.app.workflow(version=3)
    async def renew():
        await workflow.wait_for_signal("go")

    with in_background("worker", Worker(cluster.app, cluster.address, drain_seconds=0)):
        run = cluster.client.start(renew)
        stage_when(run, "go", "WAITING_FOR_SIGNAL")
    run.signal("go")
    wait_until(lambda: "Start a worker" in lead(cluster, run))
    assert "Start a worker that has version 3 of renew ," in lead(cluster, run)


def test_an_action_that_comes_too_late_says_what_happened_and_is_not_offered_again(cluster):
    run = cluster.start(Pipeline("p").approval("ok"))
    run.approve("ok", by="ann")
    run.wait(60)

    for action, words in {
        "reject?stage=0": "It was approved by ann",
        "cancel": "has ended as completed, so there is nothing to cancel",
        "signal": "has ended as completed, so there is nothing to signal",
    }.items():
        page = post(cluster.server, f"/runs/{run.id}/{action}", name="go", note="no")
        assert (page.status, words in page.text, 'method="post"' in page.html) == (409, True, False)
