"""The server's side of leases, driven by a worker that does only what it is told."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lib.processes import wait_until
from perdure import Pipeline, Retry, Stage
from perdure.v1 import run_pb2
from perdure.v1.worker_service_pb2 import LeaseRequest, Task
from tests.support.cluster import outcomes, stage_when


def test_a_lease_lasts_30_seconds_by_default(cluster):
    cluster.start("h")
    assert cluster.raw.lease().lease_seconds == 30


def test_a_lost_lease_puts_the_stage_back_without_a_retry_and_a_newer_one_fences_it(own_cluster):
    cluster = own_cluster(lease_seconds=0.5)
    raw, run = cluster.raw, cluster.start("h")
    lost, current = raw.lease(), raw.lease()

    assert raw.succeed(lost, "stale", patch={"values_json": {"k": "1"}}) == "FENCED"
    (state,) = raw.heartbeat(lost)
    assert (state.held, state.outcome) == (False, run_pb2.ATTEMPT_OUTCOME_LEASE_LOST)
    assert raw.succeed(current, "fresh") == "ACCEPTED"

    view = run.view()
    assert (view.stages["h"].output, view.stages["h"].retry_count, view.values) == ("fresh", 0, {})
    assert outcomes(view.stages["h"]) == ["LEASE_LOST", "SUCCEEDED"]
    assert (lost.attempt, current.attempt) == (1, 2)


def test_expiry_alone_does_not_supersede_an_attempt(own_cluster):
    cluster = own_cluster(lease_seconds=0.2)
    run = cluster.start("h")
    task = cluster.raw.lease()
    stage_when(run, "h", "READY")

    assert cluster.raw.succeed(task, "late") == "ACCEPTED"
    assert run.result(10) == "late"
    assert outcomes(run.view().stages["h"]) == ["SUCCEEDED"]
    assert cluster.raw.ready() == {}


def test_results_at_the_moment_of_expiry_give_one_outcome_and_no_ended_stage_reopens(own_cluster):
    cluster = own_cluster(lease_seconds=0.3)
    raw = cluster.raw
    run = cluster.start(Pipeline("p").add(*(Stage(f"s{n}", "h", depends_on=[]) for n in range(40))))
    first_attempts = raw.lease_all()

    def report_near_expiry(index):
        time.sleep(0.2 + index * 0.005)
        return raw.succeed(first_attempts[index], 1)

    with ThreadPoolExecutor(40) as pool:
        verdicts = pool.map(report_near_expiry, range(40))
        while not run.view().is_terminal:
            for task in raw.lease_all(wait=0.05):
                raw.succeed(task, task.attempt)

    for stage, verdict in zip(run.view().stages.values(), verdicts, strict=True):
        assert outcomes(stage).count("SUCCEEDED") == 1
        assert stage.output == len(stage.attempts)
        assert verdict == ("ACCEPTED" if stage.output == 1 else "FENCED")
    assert raw.lease_all(wait=0.4) == []


@pytest.mark.slow
def test_a_dropped_lease_is_lost_and_not_timed_out_while_its_workers_others_are_renewed(own_cluster):
    cluster = own_cluster(lease_seconds=2)
    raw = cluster.raw
    run = cluster.start(Pipeline("p").stage("kept", "h").stage("dropped", "h", depends_on=[], timeout=0.1))
    kept = raw.ready()["kept"]

    (again,) = wait_until(lambda: raw.heartbeat(kept)[0].held and raw.lease_all(wait=0.1))
    assert (again.stage, again.attempt) == ("dropped", 2)

    view = run.view()
    lost = view.stages["dropped"].attempts[0]
    assert lost.outcome == "LEASE_LOST"
    assert (lost.ended_at - lost.started_at).total_seconds() >= 2
    assert outcomes(view.stages["kept"]) == [None]


@pytest.mark.slow
def test_ten_losses_fail_the_stage_and_the_later_ones_back_off(own_cluster):
    cluster = own_cluster(lease_seconds=0.1)
    run = cluster.start("h")
    for _ in range(10):
        cluster.raw.lease()

    stage = run.wait(30).stages["h"]
    assert (stage.error.code, outcomes(stage)) == ("LEASE_LOST", ["LEASE_LOST"] * 10)
    gaps = [
        (b.started_at - a.ended_at).total_seconds()
        for a, b in zip(stage.attempts, stage.attempts[1:], strict=False)
    ]
    assert sum(gaps) > 0.25


def test_a_timeout_supersedes_the_attempt_and_a_waiting_heartbeat_hears_of_it(cluster):
    run = cluster.start(Pipeline("p").stage("a", "h", timeout=0.3))
    task = cluster.raw.lease()

    (state,) = cluster.raw.heartbeat(task, wait=20)
    assert (state.held, state.outcome) == (False, run_pb2.ATTEMPT_OUTCOME_TIMED_OUT)
    assert cluster.raw.succeed(task) == "FENCED"
    assert run.wait(10).error.code == "TIMEOUT"


def test_the_same_result_twice_gets_the_same_answer_and_is_applied_once(cluster):
    raw = cluster.raw
    run = cluster.start(Pipeline("p").stage("a", "h", retry=Retry(interval=0)))
    first = raw.lease()
    assert raw.fail(first) == "ACCEPTED"
    second = raw.lease()

    assert raw.fail(first) == "ACCEPTED"
    assert raw.succeed(first) == "FENCED"
    assert [raw.succeed(second, 1), raw.succeed(second, 1), raw.succeed(second, 2)] == [
        "ACCEPTED",
        "ACCEPTED",
        "FENCED",
    ]

    stage = run.view().stages["a"]
    assert (stage.retry_count, stage.output) == (1, 1)


def test_a_token_that_was_not_granted_changes_nothing(cluster):
    run = cluster.start("h")
    task = cluster.raw.lease()

    for token in ("", "nonsense\0", task.execution_id, task.lease_token[:-16] + "0" * 16):
        assert cluster.raw.succeed(Task(lease_token=token)) == "FENCED"
        assert not cluster.raw.heartbeat(Task(lease_token=token))[0].held
    assert run.view().stages["h"].status == "RUNNING"


def test_a_stage_that_is_handed_back_is_ready_at_once_and_at_no_cost(cluster):
    run = cluster.start("h")
    for _ in range(12):
        assert cluster.raw.report(cluster.raw.ready()["h"], released={}) == "ACCEPTED"

    stage = run.view().stages["h"]
    assert (stage.status, stage.retry_count, outcomes(stage)) == ("READY", 0, ["RELEASED"] * 12)


@pytest.mark.slow
def test_a_restarted_server_expires_and_times_out_nothing_for_one_lease_period(own_cluster):
    cluster = own_cluster(lease_seconds=4)
    raw = cluster.raw
    run = cluster.start(Pipeline("p").stage("timed", "h", timeout=2).stage("silent", "h", depends_on=[]))
    tasks = raw.ready()
    raw.heartbeat(*tasks.values())
    expired_by = time.time() + 4

    cluster.server.kill()
    wait_until(lambda: time.time() > expired_by)
    restarted_at = time.time()
    cluster.server.start()

    assert raw.succeed(tasks["timed"]) == "ACCEPTED"
    lost = stage_when(run, "silent", "READY").attempts[0]
    assert lost.ended_at.timestamp() >= restarted_at + 4


def test_a_newer_call_of_a_session_ends_its_waiting_one(cluster):
    request = LeaseRequest(
        worker_id="session-test", session_id="s1", handlers=[{"name": "h"}], wait_seconds=60
    )
    waiting = cluster.raw.work.Lease.future(request)
    wait_until(lambda: any(worker.id == "session-test" for worker in cluster.client.workers()))

    cluster.raw.work.Lease(LeaseRequest(worker_id="session-test", session_id="s1", max_tasks=0))
    assert list(waiting.result(20).tasks) == []
    assert all(worker.id != "session-test" for worker in cluster.client.workers())


def test_a_finished_stage_and_the_lease_on_its_successor_share_a_commit(cluster):
    raw = cluster.raw
    run = cluster.start(Pipeline("p").stage("a", "h").stage("b", "successor"))
    waiting = raw.work.Lease.future(LeaseRequest(worker_id="next-in-line", handlers=[{"name": "successor"}]))
    wait_until(
        lambda: any(worker.id == "next-in-line" and worker.handlers for worker in cluster.client.workers())
    )

    raw.succeed(raw.lease())
    assert waiting.result(20).tasks[0].stage == "b"
    stages = run.view().stages
    assert stages["b"].attempts[0].started_at == stages["a"].ended_at


@pytest.mark.slow
def test_stages_that_keep_being_lost_together_are_parted_however_late_a_worker_comes(own_cluster):
    cluster = own_cluster(lease_seconds=0.5)
    run = cluster.start(Pipeline("p").add(*(Stage(name, "h", depends_on=[]) for name in "abcde")))

    for _ in range(2):
        assert len(cluster.raw.lease_all()) == 5
        wait_until(lambda: {stage.status for stage in run.view().stages.values()} == {"READY"})

    assert cluster.raw.lease_all() == []
    assert cluster.raw.lease().attempt == 3
