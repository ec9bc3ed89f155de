"""What a step costs in calls, commits, statements and rows. Unlike times, these are the same on every run."""

from collections import Counter, defaultdict
from contextlib import closing

import pytest

import perdure
from perdure import App, Pipeline, Stage
from perdure_server.rpc.calls import Calls
from perdure_server.store import bulk
from perdure_server.store.queries import work_reads
from tests.support.raw import Raw

STEPS = 20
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


class Costs:
    """Watches a server in this process."""

    def __init__(self, monkeypatch):
        self.calls, self._transactions = Counter(), defaultdict(Counter)

        def watch(owner, name, note):
            original = getattr(owner, name)
            monkeypatch.setattr(owner, name, lambda *args, **kw: (note(*args), original(*args, **kw))[1])

        def tally(connection, **counts):
            self._transactions[connection.get_transaction() or connection.begin()].update(counts)

        def note_rows(connection, *writes):
            for each in writes:
                if each.rows:
                    tally(connection, statements=1, rows=len(each.rows), **{each.table.name: 1})

        watch(Calls, "serve", lambda _, call: self.calls.update([call.method]))
        watch(work_reads, "queued", lambda connection, *_: tally(connection, statements=1))
        watch(bulk, "select", lambda connection, table, keys, *_: keys and tally(connection, statements=1))
        watch(bulk, "write", note_rows)

    def of_results(self):
        """The statements and the rows written, for each commit that ended an attempt."""
        ending = (each for each in self._transactions.values() if each["perdure_attempts"])
        return [(each["statements"], each["rows"]) for each in ending]


@pytest.fixture
def costs(monkeypatch):
    return Costs(monkeypatch)


@pytest.fixture
def client(costs, tmp_path):
    with perdure.embedded(app, f"sqlite:///{tmp_path}/counts.db") as made:
        yield made


def test_a_pipelines_step_is_one_call_and_one_commit_of_five_rows(client, costs):
    assert client.start(chain(STEPS)).result() == 1

    assert costs.calls["ReportResults"] == len(costs.of_results()) == STEPS
    assert costs.calls["Lease"] <= 3
    assert set(costs.of_results()[1:-1]) == {(4, 5)}


def test_a_workflows_step_is_two_calls_and_two_commits_of_five_rows(client, costs):
    assert client.start(count_to, STEPS).result() == STEPS

    assert costs.calls["ReportResults"] == len(costs.of_results()) == 2 * STEPS + 1
    assert costs.calls["Lease"] <= 3
    assert costs.calls["ReadTask"] == 0
    assert set(costs.of_results()[1:-1]) == {(4, 5)}


def test_results_that_come_together_share_their_commit_and_its_statements(client, costs):
    client.start_many([chain(3, "h") for _ in range(10)])
    with closing(Raw(client.address)) as raw:
        assert len(raw.succeed_and_lease(raw.lease_all())) == 10

    assert costs.of_results() == [(4, 50)]
