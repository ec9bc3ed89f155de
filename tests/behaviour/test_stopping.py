"""Handlers that have been told to stop, and are slow to do so or never do."""

import asyncio
import threading
import time

import pytest

from _processes import wait_until
from perdure import App, Context, Pipeline, Stage
from perdure._worker import slots, watchdog
from perdure._worker.reporting import Reporter
from perdure.testing import Environment
from tests.support.cluster import outcomes, stage_when


@pytest.fixture
def release():
    """What a hung handler waits for. It is set when the test ends, so that no thread is left behind."""
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr(watchdog, "_GRACE_SECONDS", 0.05)


@pytest.fixture
def reported(monkeypatch):
    """The results that this process's workers have sent."""
    results, send = [], Reporter._send_results
    monkeypatch.setattr(
        Reporter, "_send_results", lambda self, batch: (results.extend(batch.values()), send(self, batch))
    )
    return results


@pytest.mark.parametrize("limit", ["timeout", "progress_timeout"])
def test_a_hung_handler_times_out_at_once_and_is_reported_only_when_it_has_stopped(
    cluster, release, reported, limit
):
    cluster.handler(name="hung", **{limit: 0.01})(lambda: release.wait(60))

    stage = cluster.start("hung").wait(8).stages["hung"]
    assert (outcomes(stage), stage.error.code, reported) == (["TIMED_OUT"], "TIMEOUT", [])

    release.set()
    assert wait_until(lambda: reported)[0].failure.code == "TIMEOUT"


def test_a_refused_spawn_is_reported_only_when_the_handler_has_stopped(cluster, release, reported):
    refused = threading.Event()

    @cluster.handler
    def spawns(ctx: Context):
        ctx.cancellation.on_cancel(refused.set)
        ctx.spawn(Stage("child", "h", depends_on=["nowhere"]))
        release.wait(60)

    run = cluster.start(spawns)
    assert refused.wait(30)
    assert (run.view().status, reported) == ("RUNNING", [])

    release.set()
    assert run.wait(30).error.code == "VALIDATION_ERROR"


def test_save_progress_raises_once_the_token_has_fired(cluster):
    stopped = threading.Event()

    @cluster.handler(timeout=0.2)
    def never_looks(ctx: Context):
        try:
            for row in range(6_000):
                ctx.save_progress(row)
                time.sleep(0.01)
        except asyncio.CancelledError:
            stopped.set()

    assert cluster.finish(never_looks).error.code == "TIMEOUT"
    assert stopped.wait(30)


def test_hung_handlers_give_up_their_slots_and_the_log_says_where_they_are(
    cluster, release, short_grace, caplog
):
    running, most = set(), []

    @cluster.handler(timeout=0.05)
    def partner():
        release.wait(60)

    @cluster.handler
    async def quick(ctx: Context):
        running.add(ctx.stage)
        most.append(len(running))
        await asyncio.sleep(0.01)
        running.remove(ctx.stage)

    def serves_three_at_once():
        most.clear()
        view = cluster.finish(Pipeline("p").add(*(Stage(f"s{n}", quick, depends_on=[]) for n in range(12))))
        assert view.status == "COMPLETED"
        assert max(most) <= 3
        return max(most) == 3

    cluster.serve(slots=3)
    assert [run.wait(30).error.code for run in [cluster.start(partner) for _ in range(3)]] == ["TIMEOUT"] * 3
    wait_until(serves_three_at_once)

    wait_until(lambda: caplog.text.count("handler 'partner' (stage 'partner' of run") == 3)
    assert (
        f"It is at:\n{__file__}, line {partner.fn.__code__.co_firstlineno + 2}, in partner\n" in caplog.text
    )

    release.set()
    wait_until(serves_three_at_once)


def test_an_async_handler_that_ignores_its_cancellation_is_located_too(cluster, release, short_grace, caplog):
    @cluster.handler(timeout=0.05)
    async def stubborn():
        try:
            await asyncio.sleep(60)
        finally:
            await asyncio.to_thread(release.wait, 60)

    cluster.start(stubborn)
    wait_until(lambda: ", in stubborn\n" in caplog.text)


def test_a_hung_handler_keeps_its_place_under_its_own_cap_and_is_named(cluster, release, short_grace):
    @cluster.handler(timeout=0.2, slots=1)
    def partner():
        release.wait(60)

    cluster.serve(worker_id="w")
    cluster.finish(partner)
    queued = cluster.start(partner)
    stage_when(
        queued, "partner", lambda stage: "handler 'partner' is stuck on worker 'w'" in stage.waiting_on
    )

    release.set()
    assert queued.wait(30).status == "COMPLETED"


def test_hung_handlers_past_the_bound_keep_their_slots_and_are_named(
    cluster, release, short_grace, monkeypatch, caplog
):
    monkeypatch.setattr(slots, "_MOST_STUCK", 1)
    cluster.handler(name="partner", timeout=0.05)(lambda: release.wait(60))
    cluster.handler(name="quick")(lambda: "ok")

    cluster.serve(slots=1)
    for _ in range(2):
        cluster.finish("partner")
    queued = cluster.start("quick")
    stage_when(queued, "quick", lambda stage: "handler 'partner' is stuck" in stage.waiting_on)
    assert "too many handlers are stuck" in caplog.text

    release.set()
    assert queued.result(30) == "ok"


def test_a_workflow_that_waits_for_a_step_to_stop_names_its_handler(cluster, release):
    @cluster.handler
    def partner():
        release.wait(60)

    @cluster.app.workflow
    async def main():
        await partner.options(name="quote")()

    run = cluster.start(main)
    stage_when(run, "quote", "RUNNING")
    run.cancel()
    stage_when(
        run, "main", lambda stage: stage.waiting_on.endswith("step 'quote' (handler 'partner') to stop")
    )


def test_a_hung_handler_times_out_on_a_virtual_clock_too(release, short_grace):
    app = App()
    app.handler(name="hung", timeout=0.05)(lambda: release.wait(60))
    with Environment(app) as env:
        assert env.client.start("hung").wait(30).error.code == "TIMEOUT"
