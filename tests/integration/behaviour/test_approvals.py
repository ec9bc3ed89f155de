from functools import partial

import pytest

from perdure import (
    AwaitApproval,
    Conflict,
    Context,
    InvalidRequest,
    NotFound,
    Pipeline,
    Retry,
    Stage,
    workflow,
)
from tests.support.cluster import stage_when, statuses
from tests.support.raw import refused, stage
from tests.support.timed import DAY, at


def with_approval(**options):
    return Pipeline("p").approval("review", **options).stage("after", "echo")


def test_approval_completes_the_stage_with_the_decision_as_its_output(timed):
    run = timed.start(with_approval(message="Refund over\nthe limit", timeout=DAY))
    waiting = run.view().stages["review"]
    assert (waiting.status, waiting.attempts, waiting.deadline) == ("WAITING_FOR_APPROVAL", [], at(DAY))
    assert run.view().waiting_on == (
        "stage 'review': waiting for approval, until 2030-01-02 00:00:00 UTC: Refund over the limit"
    )

    timed.advance(60)
    run.approve("review", by="manager", comment="fine \0")
    output = {"approved": True, "by": "manager", "at": "2030-01-01T00:01:00+00:00", "comment": "fine \0"}
    assert run.result(10) == {"review": output}

    decision = run.view().stages["review"].decision
    assert (decision.approved, decision.by, decision.at, decision.comment) == (
        True,
        "manager",
        at(60),
        "fine \0",
    )


def test_a_handler_that_awaits_approval_runs_once_and_its_patch_applies_at_once(timed):
    @timed.handler
    def refund(cents: int, ctx: Context) -> int | AwaitApproval:
        ctx.values["asked"] = ctx.attempt
        ctx.append(Stage("pay", "echo"))
        return AwaitApproval(f"Refund with {ctx.values['token']}?") if cents > 100 else cents

    assert timed.start(refund, 5, secrets={"token": "hunter2"}).result(10) == 5

    run = timed.start(refund, 500, secrets={"token": "hunter2"})
    view = run.view()
    assert statuses(view) == {"refund": "WAITING_FOR_APPROVAL", "pay": "PENDING"}
    assert (view.values["asked"], view.stages["pay"].waiting_on) == (1, "waiting for stage 'refund'")
    assert view.waiting_on.endswith("Refund with [REDACTED]?")
    assert view.stages["refund"].approval_message == "Refund with [REDACTED]?"

    run.approve("refund", by="manager")
    assert run.result(10)["by"] == "manager"
    assert (len(run.view().stages["refund"].attempts), run.view().stages["pay"].status) == (1, "COMPLETED")


def test_rejection_needs_a_reason_and_fails_the_stage_for_good(timed):
    @timed.handler(retry=Retry())
    def ask(ctx: Context) -> AwaitApproval:
        ctx.append(Stage("pay", "echo"))
        return AwaitApproval()

    run = timed.start(Pipeline("p").stage("review", ask).stage("after", "echo"))
    before = run.view()
    for blank in ("", " \n"):
        with pytest.raises(InvalidRequest, match="reason must not be blank"):
            run.reject("review", reason=blank)
    assert run.view() == before

    run.reject("review", reason="Too dear.", by="manager")
    view = run.wait(10)
    assert statuses(view) == {"review": "FAILED", "after": "UPSTREAM_FAILED", "pay": "CANCELLED"}
    assert (view.error.code, view.error.message) == ("BUSINESS_REJECTED", "Too dear.")
    assert (view.stages["review"].decision.reason, view.stages["review"].decision.by) == (
        "Too dear.",
        "manager",
    )


def test_the_same_decision_again_is_a_no_op_and_a_different_one_a_conflict(timed):
    approved, rejected = timed.start(with_approval()), timed.start(with_approval())
    approved.approve("review", by="first")
    rejected.reject("review", reason="first")
    views = approved.wait(10), rejected.wait(10)

    approved.approve("review", by="second")
    rejected.reject("review", reason="second")
    with pytest.raises(Conflict, match="already approved"):
        approved.reject("review", reason="no")
    with pytest.raises(Conflict, match="already rejected"):
        rejected.approve("review")
    assert (approved.view(), rejected.view()) == views


def test_a_stage_that_is_not_waiting_refuses_a_decision(timed):
    run = timed.start(Pipeline("p").sleep("nap", 60).approval("review"))
    before = run.view()

    with pytest.raises(Conflict, match="'review' is not waiting for approval: it is PENDING"):
        run.approve("review")
    with pytest.raises(Conflict, match="it is SLEEPING"):
        run.reject("nap", reason="no")
    with pytest.raises(NotFound, match="has no stage 'ghost'"):
        run.approve("ghost")
    with pytest.raises(InvalidRequest, match="comment is 9000 bytes"):
        run.approve("review", comment="x" * 9000)
    with pytest.raises(InvalidRequest, match="by cannot be 7"):
        run.approve("review", by=7)
    assert run.view() == before


def test_an_approval_times_out_counting_from_when_it_began_to_wait(timed):
    run = timed.start(Pipeline("p").sleep("nap", 100).approval("review", timeout=DAY))
    timed.advance(DAY + 99)
    assert run.view().status == "RUNNING"

    timed.advance(1)
    assert run.view().error.code == "TIMEOUT"
    with pytest.raises(Conflict, match="it is FAILED"):
        run.approve("review")


def test_approval_against_cancel_in_both_orders(timed):
    pipeline = with_approval().sleep("rest", DAY)
    first, second = timed.start(pipeline), timed.start(pipeline)

    first.approve("review")
    first.cancel()
    second.cancel()
    with pytest.raises(Conflict, match="it is CANCELLED"):
        second.approve("review")

    assert [run.view().status for run in (first, second)] == ["CANCELLED", "CANCELLED"]
    assert [statuses(run.view())["review"] for run in (first, second)] == ["COMPLETED", "CANCELLED"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"approval": {}}, "handler does not go with a built-in wait"),
        ({"handler": "", "approval": {}, "retry": {}}, "retry does not go with"),
        ({"handler": "", "approval": {"timeout_seconds": -1}}, "timeout must be"),
        ({"handler": "", "sleep_seconds": float("nan")}, "sleep must be"),
        ({"handler": "", "wait_for_signal": {"signal": "\n"}}, "signal has a control character"),
    ],
)
def test_a_bad_wait_is_refused_naming_the_field(cluster, fields, message):
    with refused("INVALID_ARGUMENT", f"stage 'a': {message}"):
        cluster.raw.start({**stage("a"), **fields})


def test_a_decision_that_names_what_was_seen_does_not_answer_the_next_continuations_question(cluster):
    @cluster.app.workflow
    async def refunds(amount: int) -> None:
        await workflow.approval("review", f"Refund {amount}?")
        workflow.continue_as_new(amount * 1000)

    run = cluster.start(refunds, 5)
    seen = stage_when(run, "review", "WAITING_FOR_APPROVAL")
    run.approve("review", began_at=seen.began_at)
    stage_when(run, "review", lambda stage: stage.approval_message == "Refund 5000?")

    for decide in (run.approve, partial(run.reject, reason="no")):
        with pytest.raises(Conflict, match="since you looked"):
            decide("review", began_at=seen.began_at)
    assert run.view().stages["review"].status == "WAITING_FOR_APPROVAL"


def test_a_decision_on_an_unknown_stage_names_the_approvals_that_wait(timed):
    with pytest.raises(NotFound, match="no stage 'reveiw'; it is waiting for approval at 'review'"):
        timed.start(with_approval()).approve("reveiw")
