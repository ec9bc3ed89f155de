"""Servers and workers are killed with SIGKILL under load, and no work is lost."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from lib.postgres import throwaway_postgres
from lib.processes import Server, wait_until
from perdure import Pipeline, Stage
from tests.support.cluster import Cluster, outcomes, stage_when

SLOTS = 10


def diamond():
    pipeline = Pipeline("diamond").stage("top", "count")
    pipeline.add(*(Stage(side, "count", depends_on=["top"]) for side in ("left", "right")))
    return pipeline.stage("bottom", "count", depends_on=["left", "right"])


class Load:
    """Callers that each start a run, await it, and start another, until told to stop."""

    def __init__(self, cluster, callers=16, most_runs=500):
        self.acknowledged = []
        self._cluster = cluster
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(callers)
        self._callers = [self._pool.submit(self._call, most_runs) for _ in range(callers)]
        cluster.callback(self._stop.set)

    def _call(self, most_runs):
        for _ in range(most_runs):
            run = self._cluster.client.start(diamond())
            self.acknowledged.append(run)
            assert run.result(120) == 5
            if self._stop.is_set():
                return

    def let_run(self):
        target = len(self.acknowledged) + 40
        wait_until(lambda: len(self.acknowledged) >= target, "more runs")

    def finish(self):
        """Check the guarantees, and return how many stages began more than once."""
        self._stop.set()
        for caller in self._callers:
            caller.result()
        assert len(self._cluster.client.runs()) == len(self.acknowledged)

        began = Counter((run, stage, int(attempt)) for _, run, stage, attempt in self._cluster.ledger())
        assert set(began.values()) == {1}
        executions = Counter((run, stage) for run, stage, _ in began)

        for run in self.acknowledged:
            for name, stage in run.view().stages.items():
                *interrupted, last = outcomes(stage)
                assert last == "SUCCEEDED"
                assert set(interrupted) <= {"LEASE_LOST", "RELEASED"}
                assert (run.id, name, len(stage.attempts)) in began
                assert executions[run.id, name] <= len(stage.attempts)
        return sum(count - 1 for count in executions.values())


def test_killing_the_server_under_load_loses_nothing_and_repeats_nothing_finished(own_cluster):
    cluster = own_cluster(lease_seconds=3)
    workers = [cluster.worker_process("--slots", SLOTS) for _ in range(2)]
    load = Load(cluster)

    for _ in range(3):
        load.let_run()
        cluster.server.kill()
        cluster.server.start()
    load.let_run()

    assert load.finish() <= 3 * len(workers) * SLOTS
    assert all(worker.alive for worker in workers)


def test_killing_workers_and_the_server_under_load_repeats_only_what_was_in_flight(own_cluster):
    cluster = own_cluster(lease_seconds=2)
    workers = [cluster.worker_process("--slots", SLOTS) for _ in range(2)]
    load = Load(cluster)

    for victims in ([workers[0]], [workers[1], cluster.server], [*workers, cluster.server]):
        load.let_run()
        for victim in victims:
            victim.kill()
        for victim in reversed(victims):
            victim.start()
    load.let_run()

    assert load.finish() <= 5 * SLOTS
    assert any(
        "LEASE_LOST" in outcomes(stage) for run in load.acknowledged for stage in run.view().stages.values()
    )


def test_what_was_acknowledged_just_before_a_kill_is_there_after_it(own_cluster):
    cluster = own_cluster()
    raw = cluster.raw
    run = cluster.start(Pipeline("p", secrets={"s": "hunter2"}).stage("a", "h").stage("z", "h"))
    raw.succeed(raw.lease(), "A", append=[{"name": "b", "handler": "h"}], patch={"values_json": {"k": "1"}})
    before = run.view()

    cluster.server.kill()
    cluster.server.start()
    task = raw.lease()
    assert (task.stage, task.values_json, task.secrets_json) == ("b", {"k": "1"}, {"s": '"hunter2"'})
    assert run.view().stages["a"] == before.stages["a"]

    raw.succeed(task, "B")
    assert [each.stage for each in raw.lease().outputs] == ["a", "b"]


@pytest.mark.usefixtures("needs_postgres")
def test_every_run_ends_when_postgresql_crashes_during_a_workers_recovery(tmp_path):
    with (
        throwaway_postgres() as postgres,
        Server(postgres.url(), "--lease-seconds", 2) as server,
        Cluster(server, tmp_path) as cluster,
    ):
        worker = cluster.worker_process("--slots", SLOTS)
        load = Load(cluster)
        load.let_run()

        worker.kill()
        worker.start()
        postgres.kill()
        server.wait_for_output("database is unavailable")
        postgres.start()

        load.let_run()
        assert load.finish() <= 2 * SLOTS
        assert "the database is back" in server.output
        assert "Traceback" not in server.output


def test_a_handler_that_kills_its_worker_does_not_take_its_neighbours_with_it(own_cluster):
    cluster = own_cluster(lease_seconds=0.3)
    poison = cluster.start("kills_its_worker")
    neighbours = [cluster.start("count") for _ in range(3)]

    worker = cluster.worker_process()
    while not all(run.view().is_terminal for run in (poison, *neighbours)):
        if not worker.alive:
            worker.start()
        wait_until(lambda: not worker.alive or all(run.view().is_terminal for run in (poison, *neighbours)))

    assert poison.view().error.code == "LEASE_LOST"
    assert [run.result(0) for run in neighbours] == [1, 1, 1]


def test_progress_survives_the_death_of_its_worker(own_cluster):
    cluster = own_cluster(lease_seconds=1)
    worker = cluster.worker_process()
    run = cluster.start("learns_a_secret", "a-secret")
    stage_when(run, "learns_a_secret", lambda stage: stage.progress)

    worker.kill()
    assert cluster.raw.lease("learns_a_secret").progress_json == '{"done":7}'
