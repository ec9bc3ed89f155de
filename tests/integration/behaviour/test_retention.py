from datetime import UTC, datetime

import pytest

from lib.processes import Server, wait_until
from perdure import NotFound, Pipeline
from perdure_server.store import tables
from tests.support.cluster import Cluster, execute


@pytest.mark.slow
def test_ended_runs_go_after_the_retention_with_all_that_they_stored_and_open_ones_stay(db, tmp_path):
    pipeline = Pipeline("p", labels={"k": "v"}, secrets={"s": "hush"}).stage("a", "h", 1)
    with Server(db) as server, Cluster(server, tmp_path) as cluster:
        ended = cluster.client.start_many([pipeline] * 250, idempotency_keys=map(str, range(250)))
        ended[0].signal("unread", 1)
        tasks = cluster.raw.lease_all()
        cluster.raw.heartbeat(*tasks, logs=[{"message": "hello"}])
        cluster.raw.succeed_and_lease(tasks)
        cluster.client.log("outside", labels={"k": "v"})
        still_open = cluster.start(Pipeline("open").wait_for_signal("never"))

    with Server(db, "--retention", "1s") as server, Cluster(server, tmp_path) as cluster:
        wait_until(lambda: len(cluster.client.runs()) == 1 and not cluster.client.logs())
        assert [run.id for run in cluster.client.runs()] == [still_open.id]
        with pytest.raises(NotFound):
            cluster.client.get_run(ended[0].id)

        left = {name: execute(db, f"SELECT count(*) FROM {name}")[0][0] for name in tables.metadata.tables}
        del (
            left["perdure_receipts"],
            left["perdure_rosters"],
            left["perdure_offered_handlers"],
            left["perdure_signing_key"],
            left["perdure_encryption"],
        )
        assert {name: count for name, count in left.items() if count} == {
            "perdure_runs": 1,
            "perdure_stages": 1,
        }
        assert not cluster.start(pipeline, idempotency_key="0").existed


def test_a_run_stays_until_its_own_end_is_old_enough_and_so_does_a_request_id(db, tmp_path):
    with Server(db, "--retention", "1h") as server, Cluster(server, tmp_path) as cluster:
        old, young, reopened = runs = [cluster.start("h") for _ in range(3)]
        for run in runs:
            run.cancel()
        execute(db, f"UPDATE perdure_runs SET ended_at = ended_at - 7200 WHERE id != '{young.id}'")
        reopened.rerun()
        execute(db, "UPDATE perdure_receipts SET created_at = created_at - 8 * 86400")
        young.rerun()
        young.cancel()

        server.kill()
        server.start()
        wait_until(lambda: len(cluster.client.runs()) < 3)
        assert {run.id for run in cluster.client.runs()} == {young.id, reopened.id} != {old.id}
        assert execute(db, "SELECT count(*) FROM perdure_receipts") == [(2,)]


def test_a_backfilled_tick_is_kept_as_long_as_its_run_so_that_it_is_not_started_again(db, tmp_path):
    year = (datetime(2020, 6, 1, tzinfo=UTC), datetime(2021, 6, 1, tzinfo=UTC))
    with Server(db, "--retention", "0.2") as server, Cluster(server, tmp_path) as cluster:
        schedules = cluster.client.schedules
        schedules.put("yearly", "h", cron="@yearly")
        assert schedules.backfill("yearly", *year) == 1
        task = cluster.raw.lease()

        cluster.client.log("younger than the tick")
        wait_until(lambda: not cluster.client.logs())
        assert schedules.backfill("yearly", *year) == 0

        cluster.raw.succeed(task)
        wait_until(lambda: not schedules.ticks("yearly"))
