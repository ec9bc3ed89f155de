"""Waits and schedules, against a server that is really killed."""

import time
from datetime import UTC, datetime
from itertools import pairwise

import pytest

from lib.processes import Server, wait_until
from perdure import Client, Pipeline, Poll
from tests.support.cluster import stage_when

SECONDS = 3


def test_each_kind_of_wait_survives_a_sigkill(own_cluster):
    cluster = own_cluster()
    run = cluster.start(
        Pipeline("p")
        .approval("review", timeout=600)
        .wait_for_signal("payment", depends_on=[], timeout=600)
        .sleep("nap", 600, depends_on=[])
        .stage("fetch", "h", depends_on=[], poll=Poll("done", interval=600, timeout=900))
        .wait_for_signal("early", depends_on=["review"])
    )
    delayed = cluster.start("h", delay=600)
    cluster.raw.succeed(cluster.raw.lease(), {"done": False})
    run.signal("early", "buffered", id="once")
    before = run.view(), delayed.view()

    cluster.server.kill()
    cluster.server.start()
    assert (run.view(), delayed.view()) == before
    assert (run.signal("early", id="once"), run.signal("payment")) == ("DUPLICATE", "DELIVERED")
    run.approve("review")
    assert run.view().stages["early"].output == "buffered"


def test_each_kind_of_wait_ends_when_its_time_has_passed_while_the_server_was_down(own_cluster):
    cluster = own_cluster()
    run = cluster.start(
        Pipeline("p")
        .approval("review", timeout=SECONDS)
        .wait_for_signal("payment", depends_on=[], timeout=SECONDS)
        .sleep("nap", SECONDS, depends_on=[])
        .stage("again", "h", depends_on=[], poll=Poll("done", interval=SECONDS))
        .stage("too-late", "h", depends_on=[], poll=Poll("done", interval=SECONDS, timeout=SECONDS))
    )
    for task in cluster.raw.lease_all():
        cluster.raw.succeed(task)
    cluster.start("delayed", delay=SECONDS)
    all_due = time.time() + SECONDS

    cluster.server.kill()
    wait_until(lambda: time.time() > all_due)
    cluster.server.start()

    assert run.signal("payment") == "BUFFERED"
    assert cluster.raw.lease("delayed").attempt == 1
    cluster.raw.succeed(cluster.raw.lease(), {"done": True})
    stages = run.wait(30).stages
    assert [stage.error and stage.error.code for stage in stages.values()] == [
        "TIMEOUT",
        "TIMEOUT",
        None,
        None,
        "TIMEOUT",
    ]
    assert stage_when(run, "again", "COMPLETED").poll_count == 2


@pytest.mark.parametrize("killed", ["before the tick", "after the tick"])
def test_a_tick_against_a_crash_starts_one_run(own_cluster, killed):
    cluster = own_cluster()
    due = time.time() + 1
    cluster.client.schedules.put("s", "h", at=datetime.fromtimestamp(due, UTC))
    if killed == "after the tick":
        wait_until(cluster.client.runs)

    cluster.server.kill()
    wait_until(lambda: time.time() > due)
    cluster.server.start()

    task = cluster.raw.lease()
    assert [tick.run_id for tick in cluster.client.schedules.ticks("s")] == [task.run_id]
    assert [run.id for run in cluster.client.runs()] == [task.run_id]


def assert_one_run_for_each_tick(client, names):
    for name in names:
        client.schedules.pause(name)
        ticks = client.schedules.ticks(name)
        times = [tick.scheduled_for.timestamp() for tick in ticks]
        assert [round(later - earlier) for later, earlier in pairwise(times)] == [1] * (len(times) - 1)
        assert {tick.outcome for tick in ticks} == {"STARTED"}
        assert sorted(run.id for run in client.runs(schedule=name)) == sorted(tick.run_id for tick in ticks)


def put_busy_schedules(client):
    names = [f"s{n}" for n in range(20)]
    for name in names:
        client.schedules.put(name, Pipeline("p").sleep("a", 0), every=1, overlap="allow", catch_up="all")
    return names


def wait_for_more_runs(client, count):
    target = len(client.runs()) + count
    wait_until(lambda: len(client.runs()) >= target)


def test_no_tick_is_lost_or_doubled_by_repeated_crashes(own_cluster):
    cluster = own_cluster()
    names = put_busy_schedules(cluster.client)
    for runs_between in (7, 13, 3):
        wait_for_more_runs(cluster.client, runs_between)
        cluster.server.kill()
        cluster.server.start()

    wait_for_more_runs(cluster.client, 20)
    assert_one_run_for_each_tick(cluster.client, names)


def test_a_tick_starts_one_run_with_two_servers(postgres):
    db = postgres.new_database()
    with Server(db) as one, Client(one.address) as client:
        names = put_busy_schedules(client)
        with Server(db) as other:
            wait_for_more_runs(client, 80)
            assert_one_run_for_each_tick(client, names)
            assert "Traceback" not in one.output + other.output
