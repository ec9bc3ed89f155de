import asyncio
import queue
import threading

import pytest

from perdure import Conflict, Context, InvalidRequest, Pipeline, Retry, RunCancelled
from tests.support.cluster import outcomes, stage_when, statuses


def test_cancel_ends_open_stages_at_once_fences_them_and_undoes_nothing(cluster):
    raw = cluster.raw
    run = cluster.start(
        Pipeline("p")
        .stage("done", "h")
        .stage("running", "h", depends_on=[])
        .stage("backing-off", "h", depends_on=[], retry=Retry(interval=600))
        .stage("ready", "unserved", depends_on=[])
        .stage("clean-up", "h", run_if_failed=True)
    )
    tasks = raw.ready()
    raw.succeed(tasks["done"], patch={"values_json": {"kept": "true"}})
    raw.fail(tasks["backing-off"])

    run.cancel()
    assert raw.succeed(tasks["running"]) == "FENCED"
    assert raw.ready() == raw.ready("unserved") == {}

    view = run.view()
    assert (view.status, view.values, view.waiting_on) == ("CANCELLED", {"kept": True}, None)
    assert list(statuses(view).values()) == ["COMPLETED"] + ["CANCELLED"] * 4
    assert outcomes(view.stages["running"]) == ["CANCELLED"]
    with pytest.raises(RunCancelled):
        run.result(10)


def test_cancelling_again_is_fine_but_a_run_that_ended_otherwise_refuses(cluster):
    cancelled = cluster.start("h")
    cancelled.cancel()
    cancelled.cancel(force=True)

    completed = cluster.start("h")
    cluster.raw.succeed(cluster.raw.lease())
    with pytest.raises(Conflict, match="already ended as COMPLETED"):
        completed.cancel()


def test_cancel_fires_the_token_of_a_sync_handler(cluster):
    began, seen = threading.Event(), queue.Queue()

    @cluster.handler
    def patient(ctx: Context):
        token = ctx.cancellation
        token.on_cancel(lambda: seen.put("callback"))
        seen.put((token.cancelled, token.reason, token.remaining, token.wait(0.01)))
        began.set()
        seen.put((token.wait(25), token.reason))
        try:
            token.raise_if_cancelled()
        except asyncio.CancelledError:
            token.on_cancel(lambda: seen.put("late callback"))

    run = cluster.start(patient)
    assert began.wait(30)
    run.cancel()

    assert seen.get(timeout=30) == (False, None, None, False)
    assert {seen.get(timeout=30) for _ in range(3)} == {"callback", (True, "CANCELLED"), "late callback"}


def test_an_async_handler_gets_cancelled_error_and_what_it_returns_then_is_discarded(cluster):
    reasons = queue.Queue()

    @cluster.handler(timeout=0.3)
    async def stubborn(ctx: Context):
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            reasons.put(ctx.cancellation.reason)
        ctx.values["half"] = "done"
        return "half done"

    run = cluster.start(stubborn)
    assert reasons.get(timeout=30) == "TIMEOUT"
    stage = stage_when(run, "stubborn", "FAILED")
    assert (stage.output, stage.error.code, run.view().values) == (None, "TIMEOUT", {})


def test_result_times_out_and_the_run_goes_on(cluster):
    run = cluster.start("h")
    with pytest.raises(TimeoutError, match=r"has not ended after 0\.1 s"):
        run.result(0.1)
    with pytest.raises(TimeoutError):
        run.wait(0)
    with pytest.raises(InvalidRequest, match="not NaN"):
        run.wait(float("nan"))

    cluster.raw.succeed(cluster.raw.lease(), "later")
    assert run.result(10) == "later"
