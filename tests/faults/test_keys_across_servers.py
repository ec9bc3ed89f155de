"""Keys, calls and entities with two servers on one PostgreSQL, and with a server that is killed."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from pydantic import BaseModel

from lib.processes import Server, wait_until
from perdure import App, Conflict, Debounce, Pipeline, Policy, RunFailed, workflow
from tests.support.cluster import Cluster

app = App()


@app.entity
class Account(BaseModel):
    balance: int = 0

    async def add(self, amount: int) -> int:
        self.balance += amount
        return self.balance

    async def pay(self, to: str) -> None:
        await workflow.entity(Account, to).call(Account.add, 1)
        self.balance -= 1


@app.handler
async def batch(items: list[int]) -> list[int]:
    return items


@app.workflow
async def read_a_few() -> list[int]:
    read = [await workflow.wait_for_signal("n", int)]
    with suppress(TimeoutError):
        while len(read) < 3:
            read.append(await workflow.wait_for_signal("n", int, timeout=0))
    return read


@app.workflow
async def echo() -> None:
    while True:
        message = await workflow.receive("echo")
        await asyncio.sleep(0.001)
        message.reply(message.payload)


@pytest.fixture
def clients(postgres, stack, tmp_path):
    """A client of each of two servers, each of which has a worker."""
    db = postgres.new_database()
    clusters = [stack.enter_context(Cluster(stack.enter_context(Server(db)), tmp_path)) for _ in range(2)]
    for cluster in clusters:
        cluster.serve(app)
    yield [cluster.client for cluster in clusters]
    assert not any("Traceback" in cluster.server.output for cluster in clusters)


def through_both(clients, count, call):
    """Make `call(client, number)` for each number, from eight threads, through each server in turn."""
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda number: call(clients[number % 2], number), range(count)))


def test_calls_of_one_entity_through_both_servers_each_take_effect_once(clients):
    balances = through_both(
        clients,
        200,
        lambda client, number: client.entity(Account, "a").call(Account.add, 1, id=str(number // 2)),
    )
    assert Counter(balances) == dict.fromkeys(range(1, 101), 2)


def test_entities_that_pay_each_other_through_both_servers_never_hang(clients):
    def pay(client, number):
        payer, payee = "ab" if number % 2 else "ba"
        try:
            client.entity(Account, payer).call(Account.pay, payee, timeout=60)
        except RunFailed as error:
            return error.message.partition(",")[0]
        return payer

    paid = Counter(through_both(clients, 60, pay))
    assert paid.keys() <= {"a", "b", "waiting would be a deadlock"}
    balances = [clients[0].entity(Account, key).state().balance for key in "ab"]
    assert balances == [paid["b"] - paid["a"], paid["a"] - paid["b"]]


def test_only_one_of_the_starts_that_race_for_a_key_wins(clients):
    def start(client, number):
        with suppress(Conflict):
            return client.start(Pipeline("p").wait_for_signal("go"), key=str(number // 8)).id

    assert sum(map(bool, through_both(clients, 80, start))) == len(clients[0].runs()) == 10


def test_every_message_is_read_once_however_the_runs_end(clients):
    through_both(clients, 100, lambda client, number: client.start(read_a_few, key="k", signal=("n", number)))
    wait_until(lambda: clients[0].current_run(read_a_few, "k") is None)
    read = [number for each in clients[0].runs() for number in clients[0].get_run(each.id).result(30)]
    assert sorted(read) == list(range(100))


def test_every_debounced_start_is_in_the_window_that_it_was_given(clients):
    debounce = Debounce(quiet=0.01, count=7, keep="all")
    runs = through_both(
        clients, 100, lambda client, number: client.start(batch, number, key="k", debounce=debounce)
    )
    assert all(number in run.result(30) for number, run in enumerate(runs))
    assert sum(len(run.result()) for run in {run.id: run for run in runs}.values()) == 100


def test_a_limit_on_open_runs_holds_across_servers(clients):
    clients[0].policies.put(Policy("three", open_runs=3))
    runs = through_both(clients, 40, lambda client, _: client.start(Pipeline("p").sleep("nap", 0.05)))
    naps = [run.wait(60).stages["nap"] for run in runs]
    spans = [(each.ended_at.timestamp() - 0.049, each.ended_at.timestamp()) for each in naps]
    assert max(sum(first <= began < last for first, last in spans) for began, _ in spans) <= 3


def test_a_call_gets_its_answer_from_the_other_server_sooner_than_a_sweep(clients):
    # If each of these waited for the sweep, which comes every 5 s, the test would time out.
    run_id = clients[0].start(echo).id
    assert [clients[number % 2].get_run(run_id).call("echo", number) for number in range(80)] == list(
        range(80)
    )


def test_calls_are_stored_with_no_worker_and_outlast_a_kill_of_the_server(own_cluster):
    cluster = own_cluster()
    account, run = cluster.client.entity(Account, "a"), cluster.client.start(echo)
    sent = [account.send(Account.add, 1) for _ in range(5)]
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(run.call, "echo", "still here")
        wait_until(lambda: run.view().unread_signals)
        cluster.server.kill()
        cluster.server.start()
        assert account.state() == Account()

        cluster.serve(app)
        assert (answer.result(60), [each.result(60) for each in sent]) == ("still here", [1, 2, 3, 4, 5])
