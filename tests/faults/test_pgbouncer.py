"""Two servers that reach their PostgreSQL through PgBouncer. Callers have one, and workers the other."""

import asyncio
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from lib.postgres import pgbouncer, pgbouncer_program
from lib.processes import Server, wait_until
from perdure import Context, Pipeline, Policy, RunCancelled, Stage, workflow
from tests.support.cluster import Cluster, execute, stage_when


@pytest.fixture(scope="module", params=["transaction", "session"])
def pooled_servers(request, postgres):
    if pgbouncer_program() is None:
        pytest.skip("PgBouncer is not installed")

    with ExitStack() as stack:
        port = stack.enter_context(pgbouncer(postgres, request.param))
        db = postgres.new_database().replace(f":{postgres.port}/", f":{port}/")
        # Leases are so long that no renewal happens, so a renewal can't be what tells a worker of a change.
        yield [stack.enter_context(Server(db, "--lease-seconds", 3600)) for _ in range(2)]


@pytest.fixture
def pair(pooled_servers, tmp_path):
    with Cluster(pooled_servers[0], tmp_path) as here, Cluster(pooled_servers[1], tmp_path) as there:
        yield here, there
        here.cancel_open_runs()

    for server in pooled_servers:
        assert "Traceback" not in server.output
        assert "unavailable" not in server.output


def test_many_pipelines_and_workflows_run_at_once_and_no_step_twice(pair):
    here, there = pair
    for cluster in pair:
        cluster.worker_process()
    pipeline = Pipeline("p").stage("a", "count").sleep("nap", 0.01).stage("b", "count", depends_on=["a"])

    def call(cluster):
        return cluster.client.start(pipeline).result(60), cluster.client.start("counts_up", 2).result(60)

    with ThreadPoolExecutor(16) as pool:
        assert set(pool.map(call, [here, there] * 30)) == {(2, 4)}

    began = [tuple(line[1:3]) for line in here.ledger()]
    assert len(began) == len(set(began)) == 60 * 6


def test_a_signal_wakes_a_workflow_on_the_other_server(pair):
    here, there = pair

    @there.app.workflow
    async def listens() -> list[str]:
        return [await workflow.wait_for_signal("go") for _ in range(2)]

    there.serve()
    run = here.client.start(listens)
    next(view for view in run.watch() if "go" in view.stages)

    assert run.signal("go", "first") == "DELIVERED"
    run.signal("go", "second", id="once")
    assert there.client.get_run(run.id).signal("go", "again", id="once") == "DUPLICATE"
    assert run.result(60) == ["first", "second"]


def test_a_cancel_reaches_a_handler_and_a_waiting_caller_on_the_other_server(pair):
    here, there = pair
    there.worker_process()
    run = here.client.start("wait_for_file", "/nonexistent")
    stage_when(run, "wait_for_file", "RUNNING")
    wait_until(here.ledger)

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(there.client.get_run(run.id).result, 20)
        run.cancel()
        assert isinstance(waiting.exception(), RunCancelled)
    wait_until(lambda: here.ledger()[-1][0] == "CANCELLED", seconds=20)


def test_a_concurrency_limit_holds_across_the_servers(pair):
    here, there = pair
    running, counts = set(), []

    @here.handler
    async def limited(ctx: Context) -> None:
        running.add(ctx.stage)
        counts.append(len(running))
        await asyncio.sleep(0.3)
        running.remove(ctx.stage)

    here.client.policies.put(Policy("three", handler=limited, concurrency=3))
    # Each worker has fewer slots than the limit, so reaching the limit takes both servers.
    for cluster in pair:
        cluster.serve(here.app, slots=2)
    stages = (Stage(f"s{number}", limited, depends_on=[]) for number in range(30))
    there.client.start(Pipeline("p").add(*stages)).result(60)

    assert (len(counts), max(counts)) == (30, 3)


def test_work_and_results_cross_within_the_short_sweep(pair):
    here, there = pair

    @there.handler
    def tell_time() -> float:
        return time.monotonic()

    there.serve()
    to_worker, to_caller = [], []
    for number in range(30):
        # Vary the delay, so that the runs start at every point between two sweeps.
        time.sleep(number / 120)
        run = here.client.start(tell_time)
        started_at = time.monotonic()
        ran_at = run.result(60)
        to_worker.append(ran_at - started_at)
        to_caller.append(time.monotonic() - ran_at)

    for name, delays in (("start to handler", to_worker), ("handler to caller", to_caller)):
        print(f"{name}: median {statistics.median(delays):.3f} s, longest {max(delays):.3f} s")  # noqa: T201
        # With the usual sweep, every 5 s, the median delay would be 2.5 s.
        assert statistics.median(delays) < 1


def test_no_session_is_left_listening_or_with_a_prepared_statement(pair):
    here, _ = pair
    for _ in range(20):
        here.client.start("unserved").view()

    # In PgBouncer's transaction mode, this query gets a PostgreSQL session that a server has just used.
    leftovers = "SELECT name FROM pg_prepared_statements UNION ALL SELECT pg_listening_channels()"
    assert execute(here.server.db, leftovers) == []
    assert (
        execute(
            here.server.db,
            "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND query ^@ 'LISTEN'",
        )
        == []
    )
