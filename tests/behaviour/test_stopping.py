"""Handlers that have been told to stop, and are slow to do so or never do."""

import asyncio
import threading
import time

import pytest

from _processes import wait_until
from perdure import Context, Stage
from perdure._worker.reporting import Reporter
from tests.support.cluster import outcomes


@pytest.fixture
def release():
    """What a hung handler waits for. It is set when the test ends, so that no thread is left behind."""
    event = threading.Event()
    yield event
    event.set()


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
