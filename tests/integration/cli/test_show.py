import json
import re
import shlex

import pytest
from google.protobuf.timestamp_pb2 import Timestamp

from perdure import Context, Failure, Pipeline, Policy, Retry, Stage, workflow
from tests.support.cluster import stage_when
from tests.support.raw import stage


def tree(shown):
    lines = shown.split("\nSTAGE ")[1].split("\n\n")[0].splitlines()
    return lines[1:]


def suggestions(shown):
    """The words of each suggested command, after `perdure`."""
    return [shlex.split(line, comments=True)[1:] for line in shown.partition("\nNext\n")[2].splitlines()]


def began_at(run, name):
    time = Timestamp()
    time.FromDatetime(run.view().stages[name].began_at)
    return time.ToJsonString()


def test_it_leads_with_the_wait_nests_the_stages_and_gives_the_command_that_ends_it(cluster, invoke, key):
    @cluster.handler
    def fan(ctx: Context):
        ctx.append(Stage("left", "leaf"), Stage("right", "leaf"))

    @cluster.handler
    def leaf():
        return 1

    @cluster.app.workflow
    async def refund():
        await leaf()
        await workflow.approval("second look", message="Over the limit")

    @cluster.app.workflow
    async def checkout():
        await refund()

    run = cluster.start(Pipeline("order").stage("fan", fan).stage("checkout", checkout), idempotency_key=key)
    stage_when(run, "second look", "WAITING_FOR_APPROVAL")
    shown = invoke("show", key).stdout

    assert shown.splitlines()[0] == "RUNNING  stage 'second look': waiting for approval: Over the limit"
    assert [line[:18].rstrip() for line in tree(shown)] == [
        "fan",
        "├─ left (leaf)",
        "└─ right (leaf)",
        "checkout",
        "└─ refund",
        "   ├─ leaf",
        "   └─ second look",
    ]

    approve = suggestions(shown)[0]
    assert approve == ["approve", key, "second look", "--began-at", began_at(run, "second look")]
    invoke(*approve)
    assert run.wait(10).status == "COMPLETED"
    assert suggestions(invoke("show", key, "--exit-status").stdout) == []


def test_it_leads_with_the_failure_and_each_action_that_it_suggests_works(cluster, invoke):
    @cluster.handler
    def charge():
        raise ValueError("declined")

    run = cluster.start(Pipeline("order").stage("--it's $HOME", charge))
    run.wait(10)
    shown = invoke("show", run.id, "--exit-status", code=3).stdout
    assert shown.startswith(
        'FAILED  stage "--it\'s $HOME" failed with UNHANDLED_EXCEPTION: ValueError: declined'
    )
    assert 'raise ValueError("declined")' in shown

    rerun, skip, logs = suggestions(shown)
    invoke(*logs)
    invoke(*rerun)
    assert len(run.wait(10).stages["--it's $HOME"].attempts) == 2
    invoke(*skip)
    assert run.wait(10).status == "COMPLETED"


def test_each_kind_of_wait_has_its_next_step(cluster, invoke, key):
    def suggested(run, code=5):
        return suggestions(invoke("show", run.id, "--exit-status", code=code).stdout)

    unserved = cluster.start("nobody")
    assert suggested(unserved)[0] == ["worker", "MODULE:APP"]
    unserved.pause()
    assert suggested(unserved)[0] == ["resume", unserved.id]
    unserved.cancel()
    assert suggested(unserved, code=4) == [["rerun", unserved.id]]

    waiting = cluster.start(Pipeline("p").wait_for_signal("payment", signal="paid"))
    assert invoke(*suggested(waiting)[0]).stdout == "DELIVERED\n"

    retrying = cluster.start(Pipeline("p").stage("a", key, retry=Retry(interval=600)))
    cluster.raw.fail(cluster.raw.lease(key))
    logs, rerun, skip = suggested(retrying)
    invoke(*logs)
    invoke(*rerun)
    assert retrying.view().stages["a"].status == "READY"
    invoke(*skip)
    assert retrying.view().stages["a"].status == "SKIPPED"


def test_a_stage_that_a_policy_holds_points_to_the_policies(cluster, invoke, key):
    cluster.client.policies.put(Policy(key, handler=key, concurrency=1))
    cluster.callback(cluster.client.policies.delete, key)
    run = cluster.start(Pipeline("p").stage("a", key).stage("b", key, depends_on=[]))
    cluster.raw.lease_all(key)

    assert suggestions(invoke("show", run.id).stdout) == [["policy", "list"]]


def test_a_suggestion_keeps_an_address_that_was_given_as_a_flag(cluster, invoke):
    run = cluster.start(Pipeline("p").approval("review"))
    address = cluster.address.replace("127.0.0.1", "localhost")

    shown = invoke("show", run.id[:20], "--address", address).stdout
    assert suggestions(shown)[0] == [
        "approve",
        run.id,
        "review",
        "--began-at",
        began_at(run, "review"),
        "--address",
        address,
    ]


def test_a_large_run_is_collapsed_to_what_matters_and_counts_the_rest(cluster, invoke, key):
    items = [stage(f"item-{number}", "nobody", depends_on=[]) for number in range(2100)]
    items[1234]["handler"] = key
    run = cluster.start(Pipeline("p").stage("fan", key).stage("sum", "nobody"))
    cluster.raw.succeed(cluster.raw.lease(key), append=items)
    cluster.raw.spawn(task := cluster.raw.lease(key), {"name": "deep", "approval": {}})
    cluster.raw.heartbeat(task, progress_json="0.5")

    lines = tree(invoke("show", run.id).stdout)
    assert len(lines) < 15
    assert [line.split()[:3] for line in lines[-4:-1]] == [
        ["│", "└─", "deep"],
        ["└─", "…", "2,096"],
        ["sum", "(nobody)", "PENDING"],
    ]
    assert lines[-5].endswith("progress 0.5")
    assert lines[-3].endswith("2,096 READY")

    assert len(tree(invoke("show", run.id, "--all").stdout)) == 2103


def test_a_chain_of_appends_is_not_indented_without_end(cluster, invoke):
    @cluster.handler
    def again(left: int, ctx: Context):
        if left:
            ctx.append(Stage(f"again-{left}", "again", left - 1))

    run = cluster.start(again, 70)
    run.wait(30)

    lines = tree(invoke("show", run.id, "--all").stdout)
    assert (len(lines), max(map(len, lines)) < 70) == (71, True)
    assert "again-1 " in invoke("show", run.id).stdout


def test_a_preview_is_masked_before_it_is_cut_and_a_large_payload_is_only_sized(cluster, invoke):
    secret = "hunter2" * 40

    @cluster.handler
    def echo(value):
        return value

    @cluster.handler
    def fail():
        raise Failure(secret)

    pipeline = Pipeline("p", secrets={"token": secret}, values={"copy": secret})
    run = cluster.start(pipeline.stage("a", echo, secret).stage("b", echo, "x" * 2**20).stage("c", fail))
    run.wait(10)

    shown = invoke("show", run.id).stdout
    assert ("hunter2" in shown, "(1,024 KiB)" in shown) == (False, True)
    assert len(json.loads(invoke("show", run.id, "--json").stdout)["stages"]["b"]["output"]) == 2**20


@pytest.mark.slow
def test_a_run_of_100_000_stages_is_shown_in_one_screen(cluster, invoke):
    run = cluster.start(Pipeline("p").add(*(Stage(f"s{n}", "nobody", depends_on=[]) for n in range(100_000))))

    shown = invoke("show", run.id).stdout
    assert len(shown.splitlines()) < 30
    assert "99,997 READY" in shown


def test_a_suggested_decision_that_is_pasted_twice_does_not_answer_the_next_question(cluster, invoke):
    @cluster.app.workflow
    async def ask(number: int):
        await workflow.approval("review", message=f"Question {number}")
        workflow.continue_as_new(number + 1)

    run = cluster.start(ask, 1)
    stage_when(run, "review", "WAITING_FOR_APPROVAL")
    approve, reject = suggestions(invoke("show", run.id).stdout)
    invoke(*approve)
    stage_when(run, "review", lambda stage: stage.approval_message == "Question 2")

    for words in (approve, reject):
        assert "has been asked again" in invoke(*words, code=1).stderr
    for unfit in ("", "1h", "2030-01-02T03:04"):
        assert "--began-at takes a time" in invoke(*approve[:-1], unfit, code=1).stderr

    waiting = json.loads(invoke("show", run.id, "--json").stdout)["stages"]["review"]
    assert waiting["status"] == "WAITING_FOR_APPROVAL"
    invoke(*reject[:3], "--reason", "No.", "--began-at", waiting["began_at"])
    assert run.wait(60).status == "FAILED"


def test_it_says_who_approved_and_who_rejected(cluster, invoke):
    run = cluster.start(Pipeline("p", secrets={"s": "s3cret"}).approval("first").approval("second"))
    run.approve("first", by="ann")
    run.reject("second", "It has s3cret.", by="[red]bob")

    first, second = tree(invoke("show", run.id).stdout)
    assert re.search(r"approved by ann at [\d :-]+$", first)
    assert re.search(r"rejected by \[red]bob at [\d :-]+: It has \[REDACTED].$", second)


@pytest.mark.parametrize("version", [1, 3])
def test_it_says_which_version_a_waiting_workflow_needs(cluster, invoke, key, version):
    @cluster.app.workflow(name=key, version=version)
    async def order():
        await workflow.wait_for_signal("paid")

    run = cluster.start(order)
    stage_when(run, "paid", "WAITING_FOR_SIGNAL")
    assert re.search(f"\nNeeds +version {version} of workflow '{key}'\n", invoke("show", run.id).stdout)

    run.signal("paid")
    run.wait(60)
    assert "Needs" not in invoke("show", run.id).stdout
