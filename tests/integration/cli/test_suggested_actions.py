"""`perdure show` and the dashboard suggest the same actions for a run, in the same order."""

import html
import re
import shlex
from urllib.parse import parse_qs, urlsplit

import pytest
from typer.testing import CliRunner

from perdure import Context, Pipeline, Policy, Retry, Stage, workflow
from perdure.v1.worker_service_pb2 import LeaseRequest
from perdure_server.cli.command_tree import cli
from tests.support.cluster import check_while_stalled, stage_when
from tests.support.web import get


def on_the_command_line(invoke, run):
    """Each action as its command's name, followed by the stage or the signal that it acts on."""
    actions = []
    for line in invoke("show", run.id).stdout.partition("\nNext\n")[2].splitlines():
        words = shlex.split(
            re.sub(r"--stage=|--reason TEXT|--(began-at|seen-version) \S+", "", line), comments=True
        )
        actions.append(" ".join(word for word in words[1:] if word != run.id))
    return actions


def on_the_dashboard(cluster, run):
    """The links, forms and commands at the top of the run's page, written as the commands that do the same."""
    page = get(cluster.server, f"/runs/{run.id}").html
    headline = page.partition('id="headline"')[2].partition("</section>")[0]
    names = list(run.view().stages)

    actions = []
    for command, url in re.findall('<code>perdure ([^<]*)</code>|(?:href|action)="(/[^"]*)"', headline):
        address = urlsplit(html.unescape(url))
        verb, query = address.path.rpartition("/")[2], parse_qs(address.query)
        stages = [names[int(each)] if each.isdigit() else each for each in query.get("stage", [])]
        if "/stages/" not in url:
            verb = command or {"policies": "policy list"}.get(verb, verb)
            actions.append(" ".join([verb, *stages, *(["--force"] if "force" in query else [])]))
    return actions


@pytest.fixture
def suggested(cluster, invoke):
    def agreed(run):
        actions = on_the_dashboard(cluster, run)
        assert on_the_command_line(invoke, run) == actions[:6]
        return actions

    return agreed


def test_the_waits_of_a_pipeline_come_before_its_failure(cluster, suggested, key):
    run = cluster.start(
        Pipeline("p").add(
            Stage("broken", key, continue_on_failure=True),
            Stage.wait_for_signal("paid", depends_on=[]),
            Stage("flaky", key, depends_on=[], retry=Retry(interval=900)),
            Stage.approval("review", depends_on=[]),
        )
    )
    for task in cluster.raw.lease_all(key):
        cluster.raw.report(task, failure={})

    retry = ["logs flaky", "rerun flaky", "skip flaky"]
    failure = ["rerun", "skip broken", "logs"]
    assert suggested(run) == ["approve review", "reject review", *retry, "signal paid", *failure]
    run.approve("review")
    run.skip("flaky")
    assert suggested(run) == ["signal paid", *failure]
    run.cancel()
    assert suggested(run) == ["rerun"]


def test_an_unserved_handler_a_pause_and_a_policy(cluster, suggested, key):
    unserved = cluster.start("nobody")
    assert suggested(unserved) == ["worker MODULE:APP", "workers"]
    unserved.pause()
    assert suggested(unserved) == ["resume"]

    cluster.client.policies.put(Policy(key, handler=key, concurrency=1))
    cluster.callback(cluster.client.policies.delete, key)
    held = cluster.start(Pipeline("p").stage("a", key).stage("b", key, depends_on=[]))
    cluster.raw.lease_all(key)
    assert suggested(held) == ["policy list"]


@pytest.mark.slow
def test_the_suggested_worker_lists_the_queues_that_the_run_waits_in(cluster, suggested, key):
    cluster.raw.work.Lease(LeaseRequest(worker_id=key, handlers=[{"name": key, "queue": "gpu"}]))
    run = cluster.start(
        Pipeline("p").add(
            Stage("by default", key),
            Stage("by option", "nobody", queue="disk", depends_on=[]),
            Stage("on one host", "nobody", queue="worker:gone/1", depends_on=[]),
        )
    )
    assert suggested(run) == ["worker MODULE:APP --queue=disk --queue=gpu", "workers"]
    assert suggested(cluster.start(Pipeline("p").stage("s", key, queue="worker:gone/1"))) == []


@pytest.mark.slow
def test_a_stage_whose_worker_is_gone_is_not_offered_a_rerun_in_the_same_queue(own_cluster):
    cluster = own_cluster(lease_seconds=1)
    gone = Stage("read", "read", queue="worker:gone/1")

    @cluster.handler
    def download(ctx: Context):
        ctx.append(gone)

    @cluster.app.workflow
    async def index():
        await workflow.call("read", queue="worker:gone/1")

    def invoke(*words):
        return CliRunner().invoke(cli, words, env={"PERDURE_ADDRESS": cluster.address, "FORCE_COLOR": None})

    runs = [cluster.start(each) for each in (index, download, Pipeline("p").add(gone))]
    assert [run.wait(60).error.code for run in runs] == ["WORKER_GONE"] * 3
    expected = [["rerun index", "logs"], ["rerun download", "skip read", "logs"], ["skip read", "logs"]]
    assert [on_the_command_line(invoke, run) for run in runs] == expected
    assert [on_the_dashboard(cluster, run) for run in runs] == expected


def test_a_stalled_workflow(cluster, invoke, suggested, key):
    run = cluster.start(key)

    def stall():
        for task in cluster.raw.lease_all(key, workflow=True):
            cluster.raw.report(task, turn={"stalled": "changed"})

    def check():
        assert suggested(run) == ["replay MODULE:APP", f"rerun {key}"]
        deploy, restart = invoke("show", run.id).stdout.splitlines()[-2:]
        assert "# deploy code that fits" in deploy
        assert restart.endswith("start it afresh: its finished steps run again, with no compensation")

        page = get(cluster.server, f"/runs/{run.id}")
        assert re.search("Deploy code that fits.*finished steps run again, with no compensation", page.text)
        assert "afresh, with no compensation" in get(cluster.server, page.link(">Start it afresh")).text

    check_while_stalled(run, key, check, stall)


def test_a_step_that_backs_off_and_a_cancel_that_waits_for_compensation(cluster, suggested):
    @cluster.handler
    def flaky():
        raise ValueError

    @cluster.app.workflow
    async def flow():
        try:
            await flaky.options(retry=Retry(interval=900))()
        finally:
            await workflow.approval("undo")

    run = cluster.start(flow)
    stage_when(run, "flaky", "RETRY_SCHEDULED")
    assert suggested(run) == ["logs flaky"]

    run.cancel()
    stage_when(run, "undo", "WAITING_FOR_APPROVAL")
    assert suggested(run) == ["approve undo", "reject undo", "cancel --force"]


@pytest.mark.parametrize("ending", ["FAILED", "CANCELLED"])
def test_a_workflow_that_has_compensated_is_offered_the_rerun_that_the_server_accepts(
    cluster, suggested, invoke, ending
):
    @cluster.handler
    def refund():
        pass

    @cluster.app.workflow
    async def order():
        try:
            await workflow.approval("ship")
        except BaseException:
            await refund()
            raise

    run = cluster.start(order)
    stage_when(run, "ship", "WAITING_FOR_APPROVAL")
    run.cancel() if ending == "CANCELLED" else run.reject("ship", reason="no stock")
    assert run.wait(60).status == ending

    assert suggested(run) == ["rerun order", *(["rerun --force", "logs"] if ending == "FAILED" else [])]
    link = re.search('href="([^"]*)">Start [a-z]+ afresh', get(cluster.server, f"/runs/{run.id}").html)[1]
    assert "refund" in get(cluster.server, html.unescape(link)).html
    line = invoke("show", run.id).stdout.partition("\nNext\n")[2].splitlines()[0]
    pasted = shlex.split(line, comments=True)[1:]
    invoke(*pasted)
    stage_when(run, "ship", "WAITING_FOR_APPROVAL")
    assert "since you looked" in invoke(*pasted, code=1).stderr


def test_a_workflow_that_waits_for_a_newer_worker_is_not_offered_a_restart(cluster, suggested, key):
    run = cluster.start(key)
    cluster.raw.report(
        cluster.raw.lease(key, workflow=True, workflow_rules=2), turn={"consumed": 1, "more": True}
    )

    def ask_as_an_older_worker():
        assert cluster.raw.lease_all(key, workflow=True) == []

    def check():
        assert suggested(run) == ["worker MODULE:APP", "workers"]

    check_while_stalled(run, key, check, ask_as_an_older_worker)
