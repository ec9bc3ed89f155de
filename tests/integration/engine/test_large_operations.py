"""Operations on large runs are stored in pieces, hold up no other caller, and happen whole or not at all."""

import asyncio
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import perdure
from lib.processes import Server, wait_until
from perdure import App, Client, NotFound, Pipeline, Stage, workflow
from perdure_server.engine.operations.preparing import PreparedOperation
from perdure_server.store import bulk
from tests.support.cluster import Cluster, execute

# A run of this many stages is several times larger than one transaction may write.
WIDE = 6_000
MOST_ROWS = 3_500


def fan_out(count=WIDE, handler="leaf"):
    leaves = (Stage(f"s{number}", handler, number, depends_on=["root"]) for number in range(count))
    return Pipeline("wide").stage("root", "h").add(*leaves)


def stored_statuses(db, run):
    return dict(
        execute(db, f"SELECT status, count(*) FROM perdure_stages WHERE run_id = '{run.id}' GROUP BY 1")
    )


def count(db, table):
    return execute(db, f"SELECT count(*) FROM perdure_{table}")[0][0]


@pytest.fixture
def rows_by_transaction(monkeypatch):
    """Counts the rows that a server in this process writes in each transaction."""
    written, write = Counter(), bulk.write

    def counting(connection, *writes):
        written[connection.get_transaction() or connection.begin()] += sum(len(each.rows) for each in writes)
        write(connection, *writes)

    monkeypatch.setattr(bulk, "write", counting)
    return written


@pytest.mark.slow
def test_no_transaction_in_a_large_runs_life_is_large(timed, db, rows_by_transaction):
    run = timed.client.start(fan_out())
    assert timed.raw.succeed(timed.raw.lease()) == "ACCEPTED"
    assert stored_statuses(db, run) == {"COMPLETED": 1, "READY": WIDE}

    run.pause()
    assert timed.raw.lease_all("leaf") == []
    run.resume()
    run.cancel()
    assert stored_statuses(db, run) == {"COMPLETED": 1, "CANCELLED": WIDE}

    run.rerun("root")
    assert stored_statuses(db, run) == {"READY": 1, "PENDING": WIDE}
    run.cancel()
    run.delete()
    with pytest.raises(NotFound):
        run.view()

    tables = ("stages", "payloads", "attempts", "pieces", "operations", "cleanups")
    wait_until(lambda: not any(count(db, table) for table in tables), "the run's rows to be deleted")
    assert max(rows_by_transaction.values()) < MOST_ROWS


def test_a_backfill_of_large_runs_starts_them_a_few_at_a_time(timed, db, rows_by_transaction):
    timed.schedules.put("nightly", fan_out(500), cron="@daily", overlap="allow")
    now = timed.env.now
    assert timed.schedules.backfill("nightly", now - timedelta(days=11, hours=1), now) == 12
    timed.advance()

    assert count(db, "stages") == 12 * 501
    assert max(rows_by_transaction.values()) < MOST_ROWS


@pytest.mark.slow
def test_a_schedule_with_a_large_pipeline_replaces_its_large_run(timed, db, rows_by_transaction):
    timed.schedules.put("big", fan_out(), every=60, overlap="replace")
    timed.advance(121)

    assert [run.status for run in timed.client.runs()] == ["RUNNING", "CANCELLED"]
    assert max(rows_by_transaction.values()) < MOST_ROWS


@pytest.mark.slow
def test_other_callers_are_served_while_a_large_operation_is_being_decided(db, monkeypatch):
    has_begun, may_go_on, encode = threading.Event(), threading.Event(), PreparedOperation.encode

    def held_up(*arguments):
        has_begun.set()
        assert may_go_on.wait(60)
        encode(*arguments)

    app = App()

    @app.handler
    def small():
        return "served"

    with perdure.embedded(app, db) as client, ThreadPoolExecutor() as threads:
        large = client.start(fan_out())
        monkeypatch.setattr(PreparedOperation, "encode", held_up)
        cancelling = threads.submit(large.cancel)
        assert has_begun.wait(60)

        assert client.start(small).result(30) == "served"
        assert (large.view().status, cancelling.done()) == ("RUNNING", False)
        may_go_on.set()
        cancelling.result(60)
        assert large.view().status == "CANCELLED"


def test_a_large_start_that_is_repeated_meanwhile_makes_one_run(cluster):
    with ThreadPoolExecutor() as threads:
        starts = [threads.submit(cluster.client.start, fan_out(), idempotency_key="once") for _ in range(3)]
    assert len({start.result().id for start in starts}) == 1


def test_a_large_start_that_is_refused_leaves_nothing(own_cluster, db):
    cluster = own_cluster()
    stages = [{"name": f"s{number}", "handler": "h"} for number in (*range(WIDE), 0)]
    with pytest.raises(Exception, match="already taken"):
        cluster.raw.start(*stages)
    assert [count(db, table) for table in ("runs", "stages", "pieces")] == [0, 0, 0]


def kill_between_pieces(db, server, call):
    with ThreadPoolExecutor() as threads:
        calling = threads.submit(call)
        marked = "SELECT id FROM perdure_runs WHERE operation IS NOT NULL"
        wait_until(lambda: execute(db, marked) or calling.done(), "the operation to be committed")
        server.kill()
        assert execute(db, marked)


@pytest.mark.slow
def test_an_operation_that_a_kill_cuts_off_between_its_pieces_is_finished(own_cluster, db):
    cluster, wide = own_cluster(), 40_000
    with Client(cluster.address, timeout=120) as patient, Client(cluster.address, timeout=15) as hasty:
        run = patient.start(fan_out(wide))
        kill_between_pieces(db, cluster.server, hasty.get_run(run.id).cancel)
        assert "PENDING" in stored_statuses(db, run)

        cluster.server.start()
        assert run.wait(60).status == "CANCELLED"
        assert stored_statuses(db, run) == {"CANCELLED": wide + 1}


@pytest.mark.slow
def test_another_server_finishes_the_start_that_a_killed_one_had_committed(postgres, tmp_path):
    db, wide = postgres.new_database(), 40_000
    with Server(db) as dying, Server(db) as other, Cluster(other, tmp_path) as cluster:
        with Client(dying.address, timeout=15) as client:
            kill_between_pieces(db, dying, lambda: client.start(fan_out(wide)))

        (run,) = cluster.client.runs()
        assert run.stage_count == count(db, "stages") == wide + 1
        assert cluster.raw.lease().stage == "root"


@pytest.mark.slow
def test_a_workflow_starts_thousands_of_runs_in_one_turn(timed, db, rows_by_transaction):
    @timed.app.workflow
    async def main():
        return len(
            set(await asyncio.gather(*(workflow.start("unserved", number) for number in range(2_500))))
        )

    assert timed.client.start(main).result(120) == 2_500
    assert count(db, "runs") == 2_501
    assert max(rows_by_transaction.values()) < MOST_ROWS


@pytest.mark.slow
def test_a_large_run_goes_on_after_a_restart(timed):
    run_id = timed.client.start(fan_out(handler="h")).id
    timed.restart(after=1)

    assert timed.raw.succeed(timed.raw.lease()) == "ACCEPTED"
    assert timed.raw.lease().stage == "s0"
    assert timed.client.get_run(run_id).signal("unread") == "BUFFERED"
