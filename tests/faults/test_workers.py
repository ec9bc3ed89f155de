"""Worker processes: blocked, cut off, and told to stop."""

import os
import signal
import threading
import time

import pytest

from lib.processes import wait_until
from lib.proxy import Proxy
from perdure import Context, Failure, Pipeline, Stage
from tests.support.cluster import on_sqlite, outcomes, stage_when


def events(cluster):
    return [event for event, *_ in cluster.ledger()]


def start_blocked(cluster, name="go_file"):
    """Start a run and wait until its handler has begun. Return the run, and the file whose creation lets it finish."""
    go_file = cluster.folder / name
    run = cluster.start("wait_for_file", str(go_file))
    wait_until(lambda: any(run_id == run.id for _, run_id, *_ in cluster.ledger()))
    return run, go_file


def wait_for_lease_periods(seconds):
    """Sleep while leases could expire. A fixed sleep is right here, since the test is about time passing."""
    until = time.monotonic() + seconds
    wait_until(lambda: time.monotonic() > until)


def test_an_async_handler_that_blocks_for_three_lease_periods_runs_once_and_is_named(own_cluster):
    cluster = own_cluster(lease_seconds=1.5)
    worker = cluster.worker_process()

    stage = cluster.finish("blocks_the_loop", 4.5).stages["blocks_the_loop"]
    assert (outcomes(stage), events(cluster)) == (["SUCCEEDED"], ["began"])
    assert worker.output.count("WARNING") == 1
    assert "async handler 'blocks_the_loop' is blocking the event loop" in worker.output


def test_sigterm_drains_with_leases_renewed_and_takes_nothing_new(own_cluster):
    cluster = own_cluster(lease_seconds=1.5)
    worker = cluster.worker_process()
    run, go_file = start_blocked(cluster)

    worker.send(signal.SIGTERM)
    worker.wait_for_output("draining 1 attempts")
    later = cluster.start("count")
    wait_for_lease_periods(3)
    go_file.touch()

    assert worker.wait() == 0
    assert outcomes(run.view().stages["wait_for_file"]) == ["SUCCEEDED"]
    assert later.view().stages["count"].waiting_on == "no worker serves handler 'count'"


def test_unfinished_work_restarts_at_once_on_a_new_worker_with_the_same_id(cluster):
    old = cluster.worker_process("--worker-id", "same", "--drain-seconds", 60)
    run, go_file = start_blocked(cluster)
    deaf = cluster.start("deaf")
    stage_when(deaf, "deaf", "RUNNING")
    wait_until(lambda: events(cluster).count("began") == 2)

    old.send(signal.SIGTERM)
    old.wait_for_output("draining 2 attempts")
    cluster.worker_process("--worker-id", "same")
    assert cluster.start("count").result(30) == 1
    assert outcomes(run.view().stages["wait_for_file"]) == [None]

    old.send(signal.SIGTERM)
    assert old.wait() == 0
    go_file.touch()

    assert run.result(20) == 2
    assert outcomes(run.view().stages["wait_for_file"]) == ["RELEASED", "SUCCEEDED"]
    assert outcomes(deaf.view().stages["deaf"])[0] == "RELEASED"
    assert "SHUTDOWN" in events(cluster)


def test_a_worker_exits_after_its_drain_though_the_server_is_gone_and_its_loop_is_blocked(own_cluster):
    cluster = own_cluster()
    worker = cluster.worker_process("--drain-seconds", 0.2)
    cluster.start("blocks_the_loop", 600)
    wait_until(cluster.ledger)

    cluster.server.kill()
    worker.send(signal.SIGTERM)
    assert worker.wait() == 0


def test_a_worker_holds_a_finished_result_through_an_outage_longer_than_its_lease(own_cluster):
    cluster = own_cluster(lease_seconds=2)
    cluster.worker_process()
    run, go_file = start_blocked(cluster)

    cluster.server.kill()
    go_file.touch()
    wait_for_lease_periods(2.5)
    cluster.server.start()

    assert run.result(30) == 1
    assert events(cluster) == ["began", "finished"]


def test_a_worker_that_is_cut_off_fires_the_token_by_its_own_clock_and_the_stage_does_not_fail(own_cluster):
    cluster = own_cluster(lease_seconds=1.5)
    proxy = cluster.enter_context(Proxy(cluster.address))
    cluster.worker_process(address=proxy.address)
    run, go_file = start_blocked(cluster)

    proxy.refusing = True
    proxy.cut()
    wait_until(lambda: "LEASE_LOST" in events(cluster))
    go_file.touch()
    proxy.refusing = False

    assert run.result(30) == 2
    assert run.view().stages["wait_for_file"].retry_count == 0


def test_a_frozen_worker_is_fenced_when_it_wakes(own_cluster):
    cluster = own_cluster(lease_seconds=1)
    worker = cluster.worker_process()
    run, go_file = start_blocked(cluster)

    worker.send(signal.SIGSTOP)
    cluster.raw.succeed(cluster.raw.lease("wait_for_file"), "from another worker")
    go_file.touch()
    worker.send(signal.SIGCONT)

    assert cluster.start("count").result(30) == 1
    assert run.result(0) == "from another worker"


def test_timing_out_200_sync_handlers_as_they_return_gives_every_slot_back(cluster):
    all_running = threading.Barrier(50)

    @cluster.handler(timeout=0.3)
    def just_in_time(n: int, ctx: Context):
        time.sleep(max(ctx.cancellation.remaining - 0.03 + n % 10 * 0.02, 0))

    @cluster.handler
    def meet():
        all_running.wait(60)

    cluster.serve(slots=50)
    racing = cluster.finish(
        Pipeline("p").add(*(Stage(f"s{n}", just_in_time, n, depends_on=[]) for n in range(200)))
    )
    assert {len(stage.attempts) for stage in racing.stages.values()} == {1}
    assert racing.error.code == "TIMEOUT"

    meeting = cluster.finish(Pipeline("p").add(*(Stage(f"s{n}", meet, depends_on=[]) for n in range(50))))
    assert meeting.status == "COMPLETED"


def test_a_thousand_parallel_stages_run_while_the_cli_reads(cluster):
    cluster.worker_process("--slots", 5)
    run = cluster.start(Pipeline("p").add(*(Stage(f"s{n}", "count", depends_on=[]) for n in range(1_000))))

    reads = []
    while not reads or not reads[-1].stdout.startswith("COMPLETED"):
        reads += [cluster.cli("runs"), cluster.cli("show", run.id)]

    assert [(read.returncode, "lock" in read.stderr) for read in reads] == [(0, False)] * len(reads)
    assert len(cluster.ledger()) == 1_000


def test_a_handlers_child_processes_end_on_sigterm_as_in_a_plain_program(cluster):
    worker = cluster.worker_process()
    assert cluster.start("uses_pools", 5).result(15) == [-signal.SIGTERM] * 5
    assert worker.alive


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_signal_that_also_ends_a_handlers_subprocess_costs_the_stage_nothing(cluster, stop):
    worker = cluster.worker_process()
    run = cluster.start("runs_a_program")
    wait_until(cluster.ledger)

    os.killpg(worker.pid, stop)
    assert worker.wait() == 0
    cluster.raw.succeed(cluster.raw.lease("runs_a_program"))

    stage = run.view().stages["runs_a_program"]
    assert (outcomes(stage), stage.retry_count) == (["RELEASED", "SUCCEEDED"], 0)
    assert f"the program ended with {-stop}" in run.logs()[0].message


def test_a_failure_that_a_handler_chooses_during_a_drain_stands(cluster):
    began, draining = threading.Event(), threading.Event()

    @cluster.handler
    def declines():
        began.set()
        draining.wait(30)
        raise Failure("no funds")

    worker = cluster.serve(drain_seconds=30)
    run = cluster.start(declines)
    assert began.wait(30)
    worker.stop()
    draining.set()
    assert run.wait(30).error.message == "no funds"


@on_sqlite
@pytest.mark.parametrize(("workers", "stages"), [(1, 1), (4, 1), (2, 2)])
def test_a_handler_that_holds_the_gil_for_three_lease_periods_finishes_within_two_tries(
    own_cluster, workers, stages
):
    cluster = own_cluster(lease_seconds=3)
    processes = [cluster.worker_process() for _ in range(workers)]
    holding = [Stage(f"s{n}", "holds_the_gil", 9, depends_on=[]) for n in range(stages)]

    assert cluster.start(Pipeline("p").add(*holding)).wait(90).status == "COMPLETED"
    began = [stage for _, _, stage, _ in cluster.ledger()]
    assert max(map(began.count, began)) <= 2
    wait_until(lambda: any("while handler 'holds_the_gil' ran" in each.output for each in processes))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lease_that_a_second_process_renews_is_still_lost_with_its_worker(own_cluster, fault):
    cluster = own_cluster(lease_seconds=3)
    run = cluster.start("holds_the_gil", 600)
    cluster.raw.lease("holds_the_gil")
    worker = cluster.worker_process("--slots", 1)
    wait_until(cluster.ledger)
    wait_for_lease_periods(4.5)
    assert outcomes(run.view().stages["holds_the_gil"]) == ["LEASE_LOST", None]

    worker.send(fault)
    stage_when(run, "holds_the_gil", lambda stage: outcomes(stage) == ["LEASE_LOST"] * 2)
