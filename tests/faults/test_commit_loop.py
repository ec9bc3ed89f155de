"""An error inside the server affects only the run or the request that caused it."""

import signal

import pytest

from lib.processes import Server, wait_until
from perdure import PerdureError, Pipeline
from tests.support.cluster import Cluster, execute
from tests.support.raw import outputs, stage


def test_a_damaged_run_holds_up_no_other(own_cluster):
    cluster = own_cluster()
    damaged, sound = cluster.start("h"), cluster.start("h")
    cluster.server.kill()
    execute(cluster.server.db, f"UPDATE perdure_stages SET status = 'NONSENSE' WHERE run_id = '{damaged.id}'")
    cluster.server.start()

    task = cluster.raw.lease()
    assert task.run_id == sound.id
    with pytest.raises(PerdureError, match="its log says why"):
        damaged.cancel()

    cluster.raw.succeed(task, "fine")
    assert sound.result(10) == "fine"
    assert damaged.id in cluster.server.output


def test_a_server_that_was_frozen_gives_workers_time_to_be_heard(own_cluster):
    cluster = own_cluster(lease_seconds=2)
    run = cluster.start("h")
    task = cluster.raw.lease()
    started_at = run.view().stages["h"].attempts[0].started_at

    cluster.server.send(signal.SIGSTOP)
    wait_until(lambda: started_at.now(started_at.tzinfo).timestamp() > started_at.timestamp() + 3)
    cluster.server.send(signal.SIGCONT)

    assert run.view().stages["h"].status == "RUNNING"
    assert cluster.raw.heartbeat(task)[0].held


def test_two_servers_on_one_postgresql_never_decide_from_a_stale_cache(postgres, tmp_path):
    db = postgres.new_database()
    with Server(db) as a, Server(db) as b, Cluster(a, tmp_path) as one, Cluster(b, tmp_path) as other:
        run = one.start(
            Pipeline("p")
            .stage("x", "h")
            .stage("y", "h", depends_on=[])
            .stage("z", "h", depends_on=["x", "y"])
        )
        tasks = one.raw.ready()

        assert (
            other.raw.succeed(tasks["x"], 1, [stage("x1")], patch={"values_json": {"k": "1"}}) == "ACCEPTED"
        )
        assert one.raw.succeed(tasks["x"], 2) == "FENCED"
        assert one.raw.succeed(tasks["y"], 3) == "ACCEPTED"
        assert one.raw.succeed(other.raw.lease(), 4) == "ACCEPTED"

        last = one.raw.lease()
        assert (outputs(last), last.values_json) == ({"x": 1, "x1": 4, "y": 3}, {"k": "1"})
        other.client.get_run(run.id).cancel()
        assert one.raw.succeed(last) == "FENCED"
