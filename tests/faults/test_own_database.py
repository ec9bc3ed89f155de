"""Transaction handlers and the outbox, with workers, producers and servers that are killed or frozen."""

import signal
import sys

import pytest

from lib.processes import PERDURE, Process, Server, wait_until
from perdure import App, Pipeline, Retry
from tests.support.cluster import ROOT, Cluster, execute, outcomes
from tests.support.shop_database import Shop, add

MOMENTS = ["before", "inside", "after"]


class Bank(Shop):
    def __init__(self, url, cluster):
        super().__init__(url)
        execute(url, "CREATE TABLE accounts (name TEXT, cents INT)")
        execute(url, "INSERT INTO accounts VALUES ('from', 0), ('to', 0)")
        self.cluster, self.client = cluster, cluster.client
        self.options = {"env": {"BANK_DB": url, "BANK_FOLDER": str(cluster.folder)}, "cwd": ROOT}
        cluster.callback(self.engine.dispose)

    def worker(self, app="app"):
        command = *PERDURE, "worker", f"tests.support.bank_app:{app}", "--address", self.cluster.address
        return self.cluster.enter_context(Process(*command, "--slots", 4, **self.options))

    def start(self, transfers, handler="transfer", calls=1, **options):
        pipeline = Pipeline("transfers")
        for each in transfers:
            pipeline = pipeline.stage(f"t{each['number']}", handler, each, depends_on=[], **options)
        values = {f"t{each['number']}": each for each in transfers if "moment" in each}
        return self.client.start(pipeline, values=values | {"calls": calls})

    def assert_each_was_made_once(self, run, count):
        stages = run.view().stages.values()
        assert sorted(execute(self.url, "SELECT id, text FROM entries")) == sorted(
            (stage.output, str(stage.input["number"])) for stage in stages
        )
        assert dict(execute(self.url, "SELECT name, cents FROM accounts")) == {"from": -count, "to": count}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(f"sqlite:///{tmp_path_factory.mktemp('db')}/perdure.db", "--lease-seconds", 1) as made:
        yield made


@pytest.fixture
def cluster(server, tmp_path):
    with Cluster(server, tmp_path) as made:
        yield made
        made.cancel_open_runs()


@pytest.fixture
def bank(db, cluster):
    return Bank(db, cluster)


@pytest.fixture
def postgres_bank(postgres, cluster):
    return Bank(postgres.new_database(), cluster)


def test_overlapping_transfers_are_each_made_once_through_kills_at_every_boundary(bank):
    # SQLite runs one transaction at a time, so more transfers would add no interleavings there.
    count = 100 if bank.engine.name == "sqlite" else 1_000
    transfers = [{"number": number} for number in range(count)]
    for quarter, moment in enumerate(MOMENTS, 1):
        transfers[quarter * count // 4]["moment"] = moment
    run, worker = bank.start(transfers, calls=2), bank.worker()

    for _ in MOMENTS:
        assert worker.wait(120) == -signal.SIGKILL, worker.output
        worker.start()

    assert run.wait(120).status == "COMPLETED"
    bank.assert_each_was_made_once(run, count)


def test_an_attempt_waits_for_a_frozen_one_that_has_begun_its_transaction(postgres_bank):
    bank = postgres_bank
    workers = [bank.worker(), bank.worker()]
    run = bank.start([{"number": 1, "moment": "inside", "signal": "SIGSTOP"}])

    # PostgreSQL reads a session's query a moment before its wait, so one look may show the query before this one.
    waiting = (
        "SELECT pid FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()"
        " AND starts_with(query, 'INSERT INTO perdure_transactions')"
    )
    assert len(wait_until(lambda: execute(bank.url, waiting), "the second attempt to wait")) == 1
    for each in workers:
        each.send(signal.SIGCONT)

    assert run.wait(60).status == "COMPLETED"
    bank.assert_each_was_made_once(run, 1)


def test_a_child_process_that_dies_after_its_commit_does_not_write_again(postgres_bank):
    bank = postgres_bank
    bank.worker("isolated")
    run = bank.start([{"number": 1, "moment": "after"}], "transfer_in_process", retry=Retry(interval=0.01))

    assert outcomes(run.wait(60).stages["t1"]) == ["FAILED", "SUCCEEDED"]
    bank.assert_each_was_made_once(run, 1)


def test_runs_exist_for_exactly_the_committed_rows(postgres_bank):
    bank = postgres_bank
    outbox, server = App().outbox(bank.engine), bank.cluster.server
    bank.options["env"]["BANK_RELAY_DIES"] = "yes"

    def produce(db):
        db.execute(add(outbox.start(db, "unserved")))

    with bank.engine.connect() as slow:
        produce(slow)
        for number in range(300):
            with bank.engine.connect() as db:
                produce(db)
                db.rollback() if number % 3 == 0 else db.commit()
        with Process(sys.executable, "-m", "tests.support.bank_app", **bank.options) as producer:
            assert producer.wait() == -signal.SIGKILL

        # The first relay dies with its claim, after the server has answered. The second begins with no server.
        assert bank.worker().wait() == -signal.SIGKILL
        server.kill()
        bank.worker().wait_for_output(" serves ")
        server.start()
        wait_until(lambda: bank.count("perdure_outbox") == 0, "the rows to be relayed")
        slow.commit()

    wait_until(lambda: bank.count("perdure_outbox") == 0, "the row with the lowest id to be relayed")
    assert sorted(run.idempotency_key for run in bank.client.runs(name="unserved")) == sorted(bank.entries())
    assert len(bank.entries()) == 202
