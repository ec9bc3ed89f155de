import pytest

from perdure import Conflict, NotFound, Pipeline, Poll, Retry, Stage
from tests.support.cluster import outcomes, statuses
from tests.support.raw import outputs, stage
from tests.support.timed import HOUR, at


def test_rerun_with_no_stage_resets_what_failed_and_keeps_context_and_attempts(cluster):
    raw = cluster.raw
    run = cluster.start(
        Pipeline("p")
        .stage("done", "h")
        .stage("bad", "h", retry=Retry(max_retries=1, interval=0))
        .stage("after", "h")
        .stage("clean-up", "h", run_if_failed=True)
    )
    raw.succeed(raw.lease())
    raw.fail(first := raw.lease())
    raw.fail(raw.lease(), patch={"values_json": {"kept": "1"}})
    raw.succeed(cleaned := raw.lease())
    assert run.wait(10).status == "FAILED"

    run.rerun()
    view = run.view()
    assert list(statuses(view).values()) == ["COMPLETED", "READY", "PENDING", "PENDING"]
    assert (view.status, view.error, view.ended_at, view.values) == ("RUNNING", None, None, {"kept": 1})

    raw.fail(again := raw.lease())
    for _ in range(3):
        raw.succeed(last := raw.lease())
    assert outcomes(run.wait(10).stages["bad"]) == ["FAILED", "FAILED", "FAILED", "SUCCEEDED"]
    assert run.view().status == "COMPLETED"

    assert again.idempotency_key == first.idempotency_key
    assert last.idempotency_key != cleaned.idempotency_key
    with pytest.raises(Conflict, match="nothing has failed"):
        run.rerun()


def test_rerun_of_a_stage_removes_its_appends_and_leaves_other_branches(cluster):
    raw = cluster.raw
    run = cluster.start(
        Pipeline("p").stage("a", "h").stage("other", "x", depends_on=[]).stage("z", "h", depends_on=["a"])
    )
    other = raw.lease("x")
    appends = [stage("paid"), stage("failed")]
    raw.succeed(raw.lease(), "old", [*appends, stage("dropped")], notes={"progress_json": "1"})
    raw.succeed(paid := raw.lease())
    raw.fail(failed := raw.lease())

    run.rerun("a")
    view = run.view()
    assert statuses(view) == {"a": "READY", "other": "RUNNING", "z": "PENDING"}
    assert (view.stages["a"].output, view.stages["a"].progress, view.stage_count) == (None, None, 3)

    raw.succeed(raw.lease(), "new", appends)
    raw.succeed(paid_again := raw.lease())
    raw.succeed(failed_again := raw.lease())
    assert outputs(raw.lease()) == {"a": "new", "paid": None, "failed": None}
    assert raw.succeed(other) == "ACCEPTED"
    assert (paid_again.idempotency_key != paid.idempotency_key, failed_again.idempotency_key) == (
        True,
        failed.idempotency_key,
    )


def test_rerun_of_an_appended_stage_resets_what_waited_for_its_appender(cluster):
    raw = cluster.raw
    run = cluster.start(Pipeline("p").stage("a", "h").stage("z", "h"))
    raw.succeed(raw.lease(), append=[stage("b")])
    raw.succeed(raw.lease(), 1)
    raw.succeed(raw.lease())

    run.rerun("b")
    assert statuses(run.view()) == {"a": "COMPLETED", "z": "PENDING", "b": "READY"}
    raw.succeed(raw.lease(), 2)
    assert outputs(raw.lease()) == {"a": None, "b": 2}


def test_what_named_a_removed_stage_waits_for_it_to_be_appended_again(cluster):
    raw = cluster.raw
    run = cluster.start(Pipeline("p").stage("a", "h"))
    raw.succeed(raw.lease(), append=[stage("b")])
    run.append(Stage("reader", "h", depends_on=["b"]))

    run.rerun("a")
    assert run.view().stages["reader"].waiting_on == "waiting for stage 'a'"
    raw.succeed(raw.lease(), append=[stage("b")])
    raw.succeed(raw.lease(), "second b")
    assert outputs(raw.lease()) == {"b": "second b"}


def test_rerun_against_a_late_result_in_both_orders(cluster):
    raw = cluster.raw
    run = cluster.start(Pipeline("p").stage("a", "h").wait_for_signal("hold"))

    late = raw.lease()
    run.rerun("a")
    assert raw.succeed(late, "late") == "FENCED"

    prompt = raw.lease()
    assert raw.succeed(prompt, "prompt") == "ACCEPTED"
    run.rerun("a")
    assert raw.succeed(prompt, "prompt") == "ACCEPTED"

    stage = run.view().stages["a"]
    assert (stage.status, stage.output, outcomes(stage)) == ("READY", None, ["RESET", "SUCCEEDED"])


def test_a_rejected_approval_that_is_rerun_can_be_decided_afresh_with_a_new_deadline(timed):
    run = timed.start(Pipeline("p").approval("review", timeout=HOUR).stage("after", "echo"))
    run.reject("review", reason="Not yet.")
    timed.advance(2 * HOUR)

    run.rerun("review")
    stage = run.view().stages["review"]
    assert (stage.status, stage.decision, stage.deadline) == ("WAITING_FOR_APPROVAL", None, at(3 * HOUR))
    run.approve("review")
    assert run.wait(10).status == "COMPLETED"


def test_a_poll_that_is_rerun_counts_and_times_anew(timed):
    timed.handler(name="never")(lambda: None)
    run = timed.start(Pipeline("p").stage("fetch", "never", poll=Poll(interval=10, timeout=25)))
    run.wait(10)

    run.rerun()
    stage = run.wait(10).stages["fetch"]
    assert (stage.poll_count, stage.poll_started_at, stage.ended_at, len(stage.attempts)) == (
        3,
        at(25),
        at(50),
        6,
    )


def test_a_signal_that_a_reset_wait_had_taken_goes_back_to_the_front_unless_that_wait_is_named(timed):
    run = timed.start(Pipeline("p").stage("first", "echo").wait_for_signal("s").approval("hold"))
    run.signal("s", "taken")
    run.signal("s", "unread")

    run.rerun("first")
    timed.advance()
    assert (run.view().stages["s"].output, run.view().unread_signal_count) == ("taken", 1)

    run.rerun("s")
    assert (run.view().stages["s"].output, run.view().unread_signal_count) == ("unread", 0)
    run.rerun("s")
    assert run.view().stages["s"].status == "WAITING_FOR_SIGNAL"


def test_rerun_of_a_cancelled_run_goes_on_where_it_stopped(cluster):
    raw = cluster.raw
    run = cluster.start(Pipeline("p").stage("a", "h").stage("b", "h").stage("c", "h"))
    raw.succeed(raw.lease())
    run.cancel()
    with pytest.raises(Conflict, match="was cancelled"):
        run.skip("b")

    run.rerun()
    assert statuses(run.view()) == {"a": "COMPLETED", "b": "READY", "c": "PENDING"}


def test_rerun_of_a_stage_that_would_only_be_doomed_again_is_refused(cluster):
    run = cluster.start(Pipeline("p").stage("a", "h").stage("b", "h"))
    cluster.raw.fail(cluster.raw.lease())

    with pytest.raises(Conflict, match="'b' depends on a stage that failed"):
        run.rerun("b")
    with pytest.raises(NotFound):
        run.rerun("ghost")
    assert run.view().status == "FAILED"


def test_skipping_a_failed_stage_reopens_the_run_and_lets_its_dependents_run(cluster):
    raw = cluster.raw
    run = cluster.start(
        Pipeline("p").stage("bad", "h").stage("after", "h").stage("clean-up", "h", run_if_failed=True)
    )
    raw.fail(raw.lease())
    raw.succeed(raw.lease())

    run.skip("bad")
    run.skip("bad")
    assert statuses(run.view()) == {"bad": "SKIPPED", "after": "READY", "clean-up": "PENDING"}
    raw.succeed(raw.ready()["after"])
    raw.succeed(raw.ready()["clean-up"])
    assert run.wait(10).status == "COMPLETED"
    with pytest.raises(Conflict, match="already completed"):
        run.skip("after")


def test_skipping_the_last_stage_while_others_run_leaves_the_run_open(cluster):
    run = cluster.start(Pipeline("p").stage("a", "h").stage("last", "h"))
    task = cluster.raw.lease()

    run.skip("last")
    assert run.view().status == "RUNNING"
    cluster.raw.succeed(task, "A")
    assert run.result(10) is None


def test_a_stage_skipped_before_its_dependencies_end_frees_those_that_name_it_but_not_a_sequence(cluster):
    pipeline = (
        Pipeline("p")
        .stage("a", "h")
        .stage("b", "h")
        .stage("in-sequence", "h")
        .stage("names-b", "h", depends_on=["b"])
    )
    run = cluster.start(pipeline)

    run.skip("b")
    assert cluster.raw.ready().keys() == {"a", "names-b"}
    assert run.view().stages["in-sequence"].waiting_on == "waiting for the stages before 'b'"


@pytest.mark.parametrize("action", ["rerun", "skip"])
def test_neither_lifts_a_pause_even_if_the_run_ended_during_it(cluster, action):
    run = cluster.start(Pipeline("p").stage("a", "h").stage("b", "h"))
    task = cluster.raw.lease()
    run.pause()
    cluster.raw.fail(task)
    assert run.view().status == "FAILED"

    getattr(run, action)("a")
    assert (run.view().status, cluster.raw.ready()) == ("PAUSED", {})
    run.resume()
    assert len(cluster.raw.ready()) == 1


def approval_with_payout(cluster):
    run = cluster.start(Pipeline("p").stage("signoff", "h").wait_for_signal("hold", depends_on=[]))
    cluster.raw.report(cluster.raw.lease(), success={"await_approval": {}, "append": [stage("payout")]})
    return run


def test_rerun_does_not_get_round_a_rejection(cluster):
    run = approval_with_payout(cluster)
    run.reject("signoff", reason="Fraud.")
    with pytest.raises(Conflict, match="'payout' comes from 'signoff', which is FAILED"):
        run.rerun("payout")


@pytest.mark.parametrize("rejected", [False, True])
def test_skipping_an_approval_skips_what_it_held_back(cluster, rejected):
    run = approval_with_payout(cluster)
    run.append(Stage("receipt", "h", depends_on=["payout"]))
    if rejected:
        run.reject("signoff", reason="Fraud.")

    run.skip("signoff")
    assert (statuses(run.view())["payout"], cluster.raw.ready().keys()) == ("SKIPPED", {"receipt"})


def test_an_append_that_a_rerun_would_turn_into_a_cycle_is_refused(cluster):
    raw = cluster.raw
    run = cluster.start(Pipeline("p").stage("a", "h").stage("b", "h").stage("c", "h", depends_on=["b"]))
    run.skip("b")
    tasks = raw.ready()
    raw.succeed(tasks["c"])

    assert raw.succeed(tasks["a"], append=[stage("x", depends_on=["c"])]) == "INVALID"
    assert "cycle" in run.view().error.message
