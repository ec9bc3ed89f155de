import grpc
import psycopg

from lib.processes import Server, wait_until
from perdure.v1 import run_service_pb2 as wire
from tests.support.cluster import Cluster, execute
from tests.support.raw import stage

BATCH = 1_000


def test_a_server_that_falls_behind_refuses_starts_and_serves_results_first(postgres, tmp_path):
    db = postgres.new_database()
    request = wire.StartRunsRequest(
        requests=[{"pipeline": {"name": "p", "stages": [stage("a", "other")]}}] * BATCH
    )

    with Server(db) as server, Cluster(server, tmp_path) as cluster, psycopg.connect(db) as outside:
        run = cluster.start("h")
        task = cluster.raw.lease()

        outside.execute("LOCK TABLE perdure_stages")
        calls = [cluster.raw.runs.StartRuns.future(request) for _ in range(10)]
        wait_until(lambda: sum(call.done() for call in calls) >= 4)
        report = cluster.raw.work.ReportResults.future(cluster.raw.successes([task]))
        outside.rollback()

        codes = [call.code() for call in calls]
        accepted = [
            answer.started.run_id
            for call in calls
            if not call.exception()
            for answer in call.result().answers
        ]
        assert set(codes) == {grpc.StatusCode.OK, grpc.StatusCode.RESOURCE_EXHAUSTED}
        assert execute(db, "SELECT count(*) FROM perdure_runs") == [(len(accepted) + 1,)]

        report.result()
        assert run.view().ended_at < cluster.client.get_run(max(accepted)).view().created_at
        assert cluster.start("h").view().status == "RUNNING"
