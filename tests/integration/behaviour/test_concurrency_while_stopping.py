"""An attempt holds its place under a concurrency policy until it has stopped or lost its lease."""

import threading

import pytest

from lib.processes import wait_until
from perdure import Conflict, Context, Pipeline, Policy, Retry
from tests.support.cluster import outcomes, stage_when
from tests.support.raw import stage


@pytest.fixture
def one_at_a_time(own_cluster):
    def make(**options):
        cluster = own_cluster(**options)
        cluster.client.policies.put(Policy("one", handler="h", concurrency=1))
        return cluster

    return make


def test_a_retry_after_a_timeout_waits_for_the_handler_that_is_still_at_work(one_at_a_time):
    cluster = one_at_a_time()
    may_return, attempts = threading.Event(), []

    @cluster.handler(name="h", timeout=0.3, retry=Retry(interval=0))
    def slow(ctx: Context):
        attempts.append(ctx.attempt)
        may_return.wait(60)

    run = cluster.start(slow)
    held = stage_when(run, "h", lambda stage: "held by policy" in stage.waiting_on)
    assert held.waiting_on.endswith("an attempt of handler 'h' was told to stop, and has not yet")
    assert (outcomes(held), attempts) == (["TIMED_OUT"], [1])

    may_return.set()
    run.result(30)
    assert attempts == [1, 2]


@pytest.mark.parametrize("action", ["cancel", "skip", "rerun of its appender"])
def test_the_place_is_freed_when_the_worker_reports_that_the_handler_has_stopped(one_at_a_time, action):
    cluster = one_at_a_time()
    raw = cluster.raw
    first = cluster.start(Pipeline("p").stage("parent", "appends"))
    raw.succeed(raw.lease("appends"), append=[stage("s")])
    task = raw.lease()
    second = cluster.start("h")

    {"cancel": first.cancel, "skip": lambda: first.skip("s")}.get(action, lambda: first.rerun("parent"))()
    [state] = raw.heartbeat(task)
    assert (state.held, state.lease_seconds > 0, raw.lease_all()) == (False, True, [])

    raw.report(task, released={})
    assert raw.lease().run_id == second.id


@pytest.mark.slow
def test_the_place_is_kept_while_the_lease_is_renewed_and_freed_when_it_expires(one_at_a_time):
    cluster = one_at_a_time(lease_seconds=1)
    first, second = cluster.start("h"), cluster.start("h")
    task = cluster.raw.lease()
    first.cancel()
    with pytest.raises(Conflict, match="has yet to stop"):
        first.delete()

    # Each task request waits a quarter of a lease period, so the loop lasts for more than two periods.
    for _ in range(10):
        assert cluster.raw.heartbeat(task)[0].lease_seconds > 0
        assert cluster.raw.lease_all(wait=0.25) == []

    assert cluster.raw.lease().run_id == second.id
    wait_until(lambda: cluster.raw.heartbeat(task)[0].lease_seconds == 0)
