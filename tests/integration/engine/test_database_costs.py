"""What a stage or a step costs in RPCs, commits, statements and rows. Unlike times, counts suit any machine."""

import re
import sqlite3
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field

import pytest

import perdure
from perdure import App, Pipeline, Stage
from perdure._worker.workflows import local_runner
from perdure_server.rpc.calls import Calls
from tests.support.raw import Raw

STEPS = 20
# Background work and the client's wait for the result can add a few transactions at any time. A cost of each
# step would add at least STEPS - 1.
FEWER_THAN_ONE_PER_STEP = STEPS // 2
_OUTCOME = re.compile(r"""SUCCEEDED|SUSPENDED["'],""")
app = App()


@app.handler
async def increment(number: int = 0) -> int:
    return number + 1


@app.workflow
async def count_to(steps: int) -> int:
    counted = 0
    for _ in range(steps):
        counted = await increment(counted)
    return counted


def chain(steps, handler=increment):
    return Pipeline("p").add(*(Stage(f"s{number}", handler) for number in range(steps)))


@dataclass
class Transaction:
    """What SQLite ran from one BEGIN to its COMMIT or ROLLBACK, or one statement outside any transaction."""

    # Without the BEGIN and the COMMIT or ROLLBACK. The first reads which encryption key to use, since
    # `perdure db rekey` may change that at any time.
    statements: list = field(default_factory=list)
    rows_written: int = 0

    @property
    def ends_an_attempt(self):
        """SQLite's trace shows each statement with its values, so an attempt's outcome shows wherever it is stored."""
        return any(sql.startswith("INSERT") and _OUTCOME.search(sql) for sql in self.statements)

    @property
    def only_reads_keys(self):
        return len(self.statements) == 2 and "FROM perdure_keys" in self.statements[1]


class Costs:
    """Records the RPCs of a server in this process, and every statement that SQLite runs for that server.

    The statements come from SQLite's own trace, on every connection, so no code path can bypass the count.
    """

    def __init__(self, monkeypatch):
        self.calls, self.transactions = Counter(), []
        serve, connect = Calls.serve, sqlite3.connect

        def counting_serve(calls, call, *args, **options):
            self.calls[call.method] += 1
            return serve(calls, call, *args, **options)

        monkeypatch.setattr(Calls, "serve", counting_serve)
        monkeypatch.setattr(
            sqlite3, "connect", lambda *args, **options: self._traced(connect(*args, **options))
        )

    def of_results(self):
        """Return the number of statements and of rows written, for each commit that ended an attempt."""
        return [
            (len(each.statements), each.rows_written) for each in self.transactions if each.ends_an_attempt
        ]

    def others_between_results(self):
        """Return the transactions between the first result and the last, on any connection, that ended no attempt.

        Reads of the API keys are left out. They follow the clock, so a slow machine makes more of them.
        """
        first, *_, last = (index for index, each in enumerate(self.transactions) if each.ends_an_attempt)
        between = self.transactions[first:last]
        return [each for each in between if not each.ends_an_attempt and not each.only_reads_keys]

    def _traced(self, connection):
        current, rows_before = None, 0

        def on_statement(sql):
            nonlocal current, rows_before
            if not connection.in_transaction:
                current, rows_before = Transaction(), connection.total_changes
                self.transactions.append(current)
            if sql.startswith(("COMMIT", "ROLLBACK")):
                current.rows_written = connection.total_changes - rows_before
            elif not sql.startswith("BEGIN"):
                current.statements.append(sql)

        connection.set_trace_callback(on_statement)
        return connection


@pytest.fixture
def costs(monkeypatch):
    return Costs(monkeypatch)


@pytest.fixture
def client(costs, tmp_path):
    with perdure.embedded(app, f"sqlite:///{tmp_path}/counts.db") as made:
        yield made


def test_a_pipelines_stage_is_one_call_and_one_commit_of_three_rows(client, costs):
    assert client.start(chain(STEPS)).result() == 1

    assert costs.calls["ReportResults"] == len(costs.of_results()) == STEPS
    assert costs.calls["Lease"] <= 3
    # The rows are the run's, the ended stage's and the next stage's.
    assert set(costs.of_results()[1:-1]) == {(3, 3)}
    assert len(costs.others_between_results()) < FEWER_THAN_ONE_PER_STEP


def test_a_local_step_is_one_call_and_one_commit_of_three_rows(client, costs, monkeypatch):
    # On a slow machine these limits would have some of the steps dispatched.
    for limit in ("_REPORT_SECONDS", "_TERMS_SECONDS", "_TURN_SECONDS"):
        monkeypatch.setattr(local_runner, limit, 60)
    assert client.start(count_to, STEPS).result() == STEPS

    assert costs.calls["ReportResults"] == len(costs.of_results()) == STEPS
    assert costs.calls["Lease"] <= 3
    assert costs.calls["ReadTask"] == 0
    # The step's row is new. The run's row and the workflow's row are updated.
    assert set(costs.of_results()) == {(3, 3)}
    assert len(costs.others_between_results()) < FEWER_THAN_ONE_PER_STEP


def test_a_dispatched_step_is_two_calls_and_two_commits(client, costs, monkeypatch):
    monkeypatch.setattr(local_runner, "_TERMS_SECONDS", -1)
    assert client.start(count_to, STEPS).result() == STEPS

    assert costs.calls["ReportResults"] == len(costs.of_results()) == 2 * STEPS + 1
    assert costs.calls["Lease"] <= 3
    assert costs.calls["ReadTask"] == 0
    # The turn's commit also has a row for its attempt.
    assert set(costs.of_results()[1:-1]) == {(3, 3), (4, 4)}
    assert len(costs.others_between_results()) < FEWER_THAN_ONE_PER_STEP


def test_results_that_come_together_share_their_commit_and_its_statements(client, costs):
    client.start_many([chain(3, "h") for _ in range(10)])
    with closing(Raw(client.address)) as raw:
        assert len(raw.succeed_and_lease(raw.lease_all())) == 10

    assert costs.of_results() == [(3, 30)]
