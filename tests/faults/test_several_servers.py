"""Several equal servers on one PostgreSQL."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg
import pytest

from lib.processes import Server, wait_until
from perdure import App, Client, Context, Pipeline, Policy, Stage, Worker
from perdure._util.background import in_background
from perdure.v1 import worker_service_pb2 as wire
from tests.support.cluster import Cluster, outcomes, stage_when


@pytest.fixture
def pair(postgres, tmp_path):
    """Gives a function that starts two servers on one database."""
    with ExitStack() as stack:

        def make(*flags, db=None):
            db = db or postgres.new_database()
            servers = [stack.enter_context(Server(db, *flags)) for _ in range(2)]
            return [stack.enter_context(Cluster(server, tmp_path)) for server in servers]

        yield make


def test_work_signals_and_results_cross_between_servers_sooner_than_a_sweep(pair):
    here, there = pair()

    @there.handler
    def echo(ctx: Context):
        return dict(ctx.outputs)

    there.serve()
    wait_until(here.client.workers)
    pipeline = Pipeline("p").stage("a", echo).wait_for_signal("go").sleep("nap", 0.01).stage("b", echo)

    # These 30 runs pass from one server to the other 90 times. If each pass waited for the sweep, which comes every
    # 5 s, the test would time out.
    for _ in range(30):
        run = here.client.start(pipeline)
        next(view for view in run.watch() if view.stages["go"].status == "WAITING_FOR_SIGNAL")
        run.signal("go")
        assert run.result() == {"nap": None}


def test_a_worker_that_has_changed_servers_is_listed_once(pair):
    here, there = pair()
    there.handler(name="echo")(lambda: None)
    there.serve(worker_id="mover")
    [before] = wait_until(here.client.workers)

    there.server.kill()
    here.serve(there.app, worker_id="mover")
    wait_until(lambda: any(each.last_seen_at > before.last_seen_at for each in here.client.workers()))
    assert [each.id for each in here.client.workers()] == ["mover"]


def test_a_cancel_on_one_server_reaches_the_handler_on_another(pair):
    here, there = pair("--lease-seconds", 3600)
    there.worker_process()
    for number in range(1, 4):
        run = here.client.start("wait_for_file", "/nonexistent")
        stage_when(run, "wait_for_file", "RUNNING")
        run.cancel()
        wait_until(lambda n=number: sum(line[0] == "CANCELLED" for line in here.ledger()) == n, seconds=20)


def test_a_view_knows_the_workers_of_every_server(pair):
    here, there = pair()
    there.raw.lease_all()
    wait_until(here.client.workers)

    assert "waiting for a free worker" in here.client.start("h").view().waiting_on


def test_a_limit_holds_across_servers_from_when_it_is_put(pair):
    here, there = pair()
    there.raw.lease_all()
    here.client.policies.put(Policy("three", concurrency=3))
    here.client.start(Pipeline("p").add(*(Stage(f"s{n}", "h", depends_on=[]) for n in range(60))))
    running, done = set(), []

    def work(cluster):
        while len(done) < 60:
            for task in cluster.raw.lease_all(wait=0.2, max_tasks=2):
                running.add(task.stage)
                done.append(len(running))
                cluster.raw.heartbeat(task)
                running.remove(task.stage)
                cluster.raw.succeed(task)

    assert (
        len(there.raw.lease_all(wait=30, max_tasks=2) + here.raw.lease_all(wait=30) + there.raw.lease_all())
        == 3
    )
    done += [0] * 3
    here.client.policies.put(Policy("three", concurrency=5))
    with ThreadPoolExecutor() as pool:
        list(pool.map(work, [here, there] * 3))
    assert max(done) <= 2


def test_a_locked_run_is_put_off_and_holds_up_no_other(pair):
    here, _ = pair()
    locked, free = here.start("h"), here.start("h")
    tasks = {task.run_id: task for task in here.raw.lease_all()}

    with psycopg.connect(here.server.db) as outside:
        outside.execute("SELECT 1 FROM perdure_runs WHERE id = %s FOR UPDATE", [locked.id])
        waiting = here.raw.work.ReportResults.future(here.raw.successes([tasks[locked.id]]))

        states = here.raw.heartbeat(tasks[locked.id], tasks[free.id])
        assert [(state.held, state.lease_seconds > 0) for state in states] == [(True, False), (True, True)]
        assert here.raw.succeed(tasks[free.id], 1) == "ACCEPTED"
        assert (free.result(30), locked.view().status, waiting.done()) == (1, "RUNNING", False)

    assert waiting.result().answers[0].verdict == wire.VERDICT_ACCEPTED


def test_a_start_that_another_server_has_half_made_holds_up_no_other(pair):
    here, _ = pair()
    with psycopg.connect(here.server.db) as outside, ThreadPoolExecutor() as pool:
        outside.execute("INSERT INTO perdure_receipts VALUES ('default', 'same', '', '', 0)")
        waiting = pool.submit(here.raw.start, {"name": "a", "handler": "other"}, request_id="same")
        for _ in range(20):
            here.start("h")
            assert here.raw.succeed(here.raw.lease()) == "ACCEPTED"

        assert not waiting.done()
        outside.rollback()
        assert waiting.result().run_id


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_client_and_a_worker_fail_over_without_losing_a_lease(pair, fault):
    clusters = {each.address: each for each in pair("--lease-seconds", 6)}
    app, may_finish = App(), []

    @app.handler
    def held(ctx: Context) -> int:
        wait_until(lambda: may_finish or ctx.cancellation.cancelled)
        return ctx.attempt

    worker = Worker(app, list(clusters), drain_seconds=0)
    with in_background("worker", worker), Client(",".join(clusters)) as client:
        run = client.start(held)
        stage_when(run, "held", "RUNNING")
        began = time.monotonic()
        clusters[worker._connection.address].server.send(fault)

        wait_until(lambda: run.view() and time.monotonic() > began + 7)
        may_finish.append(True)
        assert outcomes(run.wait(60).stages["held"]) == ["SUCCEEDED"]


def test_a_worker_stays_with_a_server_that_is_only_slow(pair):
    clusters = pair("--lease-seconds", 8)
    app, finished = App(), []

    @app.handler
    def held(ctx: Context) -> None:
        wait_until(lambda: finished or ctx.cancellation.cancelled)

    worker = Worker(app, [each.address for each in clusters], drain_seconds=0)
    with in_background("worker", worker), psycopg.connect(clusters[0].server.db) as outside:
        stage_when(clusters[0].client.start(held), "held", "RUNNING")
        channel = worker._connection._channel()

        # While the table is locked the server can answer no renewal, so each renewal times out.
        outside.execute("LOCK TABLE perdure_runs")
        probes, check = [], channel.check
        channel.check = lambda seconds: probes.append(check(seconds)) or probes[-1]
        wait_until(lambda: probes or worker._connection._channel() is not channel)
        wait_until(lambda: not channel.is_being_checked)

        assert ([probe.answered > 0 for probe in probes[:1]], worker._connection._channel()) == (
            [True],
            channel,
        )
        finished.append(True)


def test_a_rolling_restart_fails_no_run_and_repeats_no_step(pair):
    clusters = pair()
    addresses = ",".join(each.address for each in clusters)
    for _ in range(2):
        clusters[0].worker_process(address=addresses)

    pipeline = Pipeline("p").stage("a", "count").stage("b", "count")
    finished, is_over = [], []

    def load(client):
        while not is_over:
            finished.append((client.start(pipeline).result(), client.start("counts_up", 2).result()))

    with Client(addresses) as client, ThreadPoolExecutor() as pool:
        loads = [pool.submit(load, client) for _ in range(6)]
        for cluster in clusters * 2:
            goal = len(finished) + 20
            wait_until(lambda goal=goal: len(finished) > goal or any(each.done() for each in loads))
            cluster.server.stop()
            cluster.server.start()
        is_over.append(True)
        for each in loads:
            each.result()

    assert set(finished) == {(2, 4)}
    began = [tuple(line[1:3]) for line in clusters[0].ledger()]
    assert len(began) == len(set(began))
