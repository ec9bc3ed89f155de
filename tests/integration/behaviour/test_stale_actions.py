"""An action can name the version of the run that its sender saw. Only a later change that matters to it refuses it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure import Conflict, Context, Failure, Pipeline, workflow
from tests.support.cluster import stage_when, statuses


def branches(cluster):
    """A run of three approvals, which needs no worker. `left` has been rejected, and `right` is waiting."""
    pipeline = Pipeline("p").approval("left", depends_on=[]).approval("right", depends_on=[])
    run = cluster.start(pipeline.approval("join", depends_on=["left", "right"]))
    run.reject("left", "no")
    return run


def succeed(run):
    run.rerun("left")
    run.approve("left")


def fail_anew(run):
    run.rerun("left")
    run.reject("left", "still no")


@pytest.mark.parametrize("action", ["rerun", "skip"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (succeed, "stage 'left' has ended as COMPLETED"),
        (fail_anew, "stage 'left' has ended as FAILED"),
        (lambda run: run.rerun("left"), "stage 'left' has been rerun"),
        (lambda run: run.skip("left"), "stage 'left' has ended as SKIPPED"),
        (lambda run: run.cancel(), "has been cancelled"),
    ],
    ids=["succeeded", "failed anew", "rerun", "skipped", "cancelled"],
)
def test_a_stage_that_has_changed_is_left_as_it_is(cluster, action, change, cause):
    run = branches(cluster)
    seen = run.preview_rerun("left").version
    change(run)
    before = run.view()

    with pytest.raises(Conflict, match=f"{cause} since you looked"):
        getattr(run, action)("left", seen_version=seen)
    assert run.view() == before


@pytest.mark.parametrize("stage", ["left", None])
def test_the_progress_of_another_branch_does_not_refuse_a_rerun(cluster, stage):
    run = branches(cluster)
    seen = run.view().version
    run.approve("right")
    assert run.view().status == "FAILED"

    run.rerun(stage, seen_version=seen)
    assert statuses(run.view()) == {"left": "WAITING_FOR_APPROVAL", "right": "COMPLETED", "join": "PENDING"}


def test_two_failed_branches_can_each_be_rerun_from_one_look(cluster):
    run = branches(cluster)
    run.reject("right", "no")
    seen = run.view().version
    run.rerun("left", seen_version=seen)
    run.rerun("right", seen_version=seen)


def test_a_rerun_does_not_reach_a_failure_or_a_result_that_its_preview_did_not_show(cluster):
    run = branches(cluster)
    preview = run.preview_rerun()
    run.reject("right", "no")
    with pytest.raises(Conflict, match="'right' has ended as FAILED"):
        run.rerun(seen_version=preview.version)

    run = cluster.start(Pipeline("p").approval("first").approval("second"))
    run.approve("first")
    preview = run.preview_rerun("first")
    assert (preview.reset, preview.completed, preview.completed_count) == (["first", "second"], ["first"], 1)
    run.approve("second")
    with pytest.raises(Conflict, match="'second' has ended as COMPLETED"):
        run.rerun("first", seen_version=preview.version)


def test_a_step_is_not_rerun_once_its_workflow_has_gone_on_to_complete(cluster):
    @cluster.handler
    def charge():
        raise Failure("declined")

    @cluster.app.workflow
    async def order():
        try:
            await charge()
        except Failure:
            await workflow.wait_for_signal("paid")

    run = cluster.start(order)
    stage_when(run, "paid", "WAITING_FOR_SIGNAL")
    preview = run.preview_rerun("charge", force=True)
    run.signal("paid")
    run.result(10)
    with pytest.raises(Conflict, match="has ended as COMPLETED"):
        run.rerun("charge", force=True, seen_version=preview.version)


def test_a_busy_run_can_be_cancelled(cluster):
    @cluster.handler
    def busy(ctx: Context):
        ctx.save_progress("at work")
        ctx.cancellation.wait(60)

    run = cluster.start(Pipeline("p").approval("signoff").stage("busy", busy))
    seen = run.view().version
    run.approve("signoff")
    stage_when(run, "busy", lambda stage: stage.progress)

    run.cancel(seen_version=seen)
    assert run.view().status == "CANCELLED"


def test_a_run_that_went_back_to_work_is_not_cancelled_resumed_or_deleted(cluster):
    run = cluster.start(Pipeline("p").approval("signoff"))
    run.pause()
    seen = run.view().version
    run.resume(seen_version=seen)
    run.pause()
    for action in (run.cancel, run.resume):
        with pytest.raises(Conflict, match="reopened or resumed"):
            action(seen_version=seen)

    run.reject("signoff", "no")
    seen = run.view().version
    run.rerun()
    run.approve("signoff")
    with pytest.raises(Conflict, match="has ended as COMPLETED since"):
        run.delete(seen_version=seen)
    with pytest.raises(Conflict, match="has not reached version"):
        run.delete(seen_version=run.view().version + 1)
    run.delete(seen_version=run.view().version)


def test_of_many_reruns_from_one_look_exactly_one_applies(cluster):
    run = branches(cluster)
    seen = run.view().version
    with ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(run.rerun, "left", seen_version=seen) for _ in range(8)]
    assert sorted(type(call.exception()).__name__ for call in calls) == ["Conflict"] * 7 + ["NoneType"]


def test_a_change_is_remembered_across_a_restart(timed):
    run = timed.start(Pipeline("p").approval("left"))
    run.reject("left", "no")
    seen = run.view().version
    succeed(run)

    timed.restart(after=1)
    with pytest.raises(Conflict, match="has ended as COMPLETED"):
        timed.client.get_run(run.id).rerun("left", seen_version=seen)
