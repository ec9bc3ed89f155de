import asyncio
import re
import signal
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import timedelta

import psutil
import pytest

from lib.chaos import checks, workload
from lib.chaos.bank.records import main_stage, read_bank
from lib.chaos.bank.tellers import PERIOD
from lib.chaos.callers import Callers
from lib.chaos.deployment import Deployment, Loss, addresses
from lib.chaos.evidence import Evidence, read_runs
from lib.chaos.ledger import Event, Reader, Writer
from lib.chaos.lost_entries import separate_lost_entries
from lib.environment import ROOT
from lib.nginx import nginx_program
from lib.processes import Process, wait_until
from perdure import AsyncClient, AttemptOutcome, RunStatus


def is_at_work(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Chaos(Process):
    """`tools/chaos`, with a record of its children."""

    def __init__(self, *flags):
        self.children = set()
        super().__init__(sys.executable, ROOT / "tools" / "chaos", *flags)

    def watch_until(self, condition):
        def look():
            with suppress(psutil.NoSuchProcess):
                self.children.update(psutil.Process(self.pid).children())
            return condition()

        wait_until(look, seconds=280)

    def finish(self):
        self.watch_until(lambda: not self.alive)
        # The resource tracker of multiprocessing ends by itself, just after its parent.
        wait_until(lambda: not any(map(is_at_work, self.children)), "its children to end", seconds=10)
        return self.wait()

    def __exit__(self, *_):
        # Send SIGTERM, since a SIGKILL would orphan the command's children.
        self.stop()


@pytest.mark.timeout(300)
@pytest.mark.parametrize("db", ["sqlite", "postgresql"])
def test_a_short_run_keeps_every_promise(db, request):
    if db == "postgresql":
        request.getfixturevalue("needs_postgres")

    with Chaos("--db", db, "--runs", 400, "--least-hits", 2, "--seed", 1) as chaos:
        assert chaos.finish() == 0, chaos.output
        assert "ok      every kind of fault hit 2 or more times" in chaos.output
        assert re.search(r"transfers that ended as deadlock +[1-9]", chaos.output), chaos.output


@pytest.mark.timeout(300)
@pytest.mark.skipif(nginx_program() is None, reason="nginx is not installed")
@pytest.mark.parametrize("db", ["sqlite", "postgresql"])
def test_a_short_run_through_nginx_keeps_every_promise_when_the_database_goes_back(db, request):
    if db == "postgresql":
        request.getfixturevalue("needs_postgres")

    with Chaos("--db", db, "--nginx", "--lose-data", "--runs", 200, "--least-hits", 1, "--seed", 1) as chaos:
        assert chaos.finish() == 0, chaos.output
        assert re.search(r"attempts lost with the data +[1-9]", chaos.output), chaos.output


def test_a_sigterm_among_the_faults_leaves_no_process_behind():
    with Chaos("--db", "sqlite", "--seed", 1) as chaos:
        chaos.watch_until(lambda: len(chaos.children) > 4 and "prlimit" in chaos.output)
        chaos.send(signal.SIGTERM)

        assert chaos.finish() == 1
        assert chaos.output.endswith("Interrupted.\n")


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    """The evidence of one real run of each shape and of each kind of transfer, with no faults."""
    count = len(workload.SHAPES)

    async def gather(deployment):
        async with AsyncClient(addresses(deployment.callers_links)) as client:
            callers = Callers(client, Writer(deployment.ledger), seed=0)
            await asyncio.gather(*map(callers.call, range(count)))
            for number in range(PERIOD):
                await callers.tellers.transfer(number)
            views = await read_runs(client)
            bank = await read_bank(client, callers.tellers.orders, views)
            return Evidence(Reader(deployment.ledger).entries(), views, count, bank=bank)

    with ExitStack() as stack:
        return asyncio.run(gather(Deployment("sqlite", tmp_path_factory.mktemp("chaos"), stack)))


def broken(evidence):
    return [promise for promise, found in checks.violations(separate_lost_entries(evidence)).items() if found]


def test_the_checker_accepts_an_honest_ledger(honest):
    assert broken(honest) == []


@pytest.mark.parametrize(
    ("event", "changes", "promise"),
    [
        (Event.STARTED, {"run": "gone"}, "no acknowledged run lost or doubled"),
        (Event.SIGNALLED, {"detail": {"value": -1}}, "no acknowledged signal lost or doubled"),
        (Event.BEGAN, {}, "no finished step repeated"),
        (Event.BEGAN, {"attempt": 9}, "no finished step repeated"),
        (Event.ANSWERED, {"detail": {"value": -1}}, "every result right"),
        (Event.REFUSED, {"detail": "NotFound"}, "every result right"),
        (Event.ORDERED, {"run": "gone"}, "every transfer ended as its callers were told"),
        (Event.SETTLED, {"detail": "lost"}, "every transfer ended as its callers were told"),
    ],
)
def test_the_checker_rejects_a_ledger_with_a_false_entry(honest, event, changes, promise):
    model = (honest.entries(event) or honest.ledger)[0]
    forged = model._replace(event=event, **changes)

    assert broken(replace(honest, ledger=[*honest.ledger, forged])) == [promise]


def test_the_checker_rejects_a_handler_that_was_given_another_outcome(honest):
    def doctor(entry):
        if entry.event != Event.BEGAN:
            return entry
        return entry._replace(detail=[seen | {"attempt": 9} for seen in entry.detail])

    assert broken(replace(honest, ledger=list(map(doctor, honest.ledger)))) == ["no stage with two outcomes"]


def test_a_late_beginning_is_excused_only_by_a_lost_lease_and_a_fault_that_held_it_up(honest):
    run = next(run for run in honest.runs.values() if run.name == "retrying")
    stage = run.stages["a"]
    late = stage.ended_at.timestamp() + 1
    ledger = [each._replace(at=late) if each.key == (run.id, "a", 1) else each for each in honest.ledger]

    attempts = [replace(stage.attempts[0], outcome=AttemptOutcome.LEASE_LOST), *stage.attempts[1:]]
    lost = {
        **honest.runs,
        run.id: replace(run, stages={**run.stages, "a": replace(stage, attempts=attempts)}),
    }
    delays = [(run.created_at.timestamp(), late)]

    assert broken(replace(honest, ledger=ledger, runs=lost)) == ["no finished step repeated"]
    assert broken(replace(honest, ledger=ledger, delays=delays)) == ["no finished step repeated"]
    assert broken(replace(honest, ledger=ledger, runs=lost, delays=delays)) == []


def test_the_checker_rejects_an_open_run(honest):
    run = next(iter(honest.runs.values()))
    runs = {**honest.runs, run.id: replace(run, status=RunStatus.RUNNING)}

    assert broken(replace(honest, runs=runs)) == ["no run left open"]


def run_named(evidence, name):
    return next(run for run in evidence.runs.values() if run.name == name)


def with_output(evidence, run, stage, output):
    stages = {**run.stages, stage: replace(run.stages[stage], output=output)}
    return replace(evidence, runs={**evidence.runs, run.id: replace(run, stages=stages)})


def test_the_checker_rejects_a_result_that_came_from_a_signal_that_is_not_stored(honest):
    """The stored signal replaced a lost one, and a worker answered from the workflow that it had cached."""
    run = run_named(honest, "listening")
    lost = next(each for each in honest.entries(Event.SIGNALLED) if each.run == run.id)
    ledger = [lost._replace(detail={"value": -1}) if each is lost else each for each in honest.ledger]
    evidence = replace(with_output(honest, run, "go", {"value": -1}), ledger=ledger)

    assert broken(evidence) == ["every result follows from what is stored"]


def test_the_checker_rejects_a_result_that_came_from_a_step_that_is_not_stored(honest):
    run = run_named(honest, "gathering")
    stale = run.stages["flow"].output | {"call_id": "lost"}
    answer = next(each for each in honest.entries(Event.ANSWERED) if each.run == run.id)
    ledger = [answer._replace(detail=stale) if each is answer else each for each in honest.ledger]
    evidence = replace(with_output(honest, run, "flow", stale), ledger=ledger)

    assert broken(evidence) == ["every result follows from what is stored"]


@pytest.mark.parametrize(
    ("event", "changes", "promise"),
    [
        (Event.STARTED, {"run": "gone"}, "no acknowledged run lost or doubled"),
        (Event.SIGNALLED, {"detail": {"value": -1}}, "no acknowledged signal lost or doubled"),
        (Event.BEGAN, {"call_id": "lost"}, "no finished step repeated"),
        (Event.BEGAN, {"call_id": "lost", "attempt": 9}, "no finished step repeated"),
        (Event.ANSWERED, {"detail": {"value": -1}}, "every result right"),
    ],
)
def test_a_loss_excuses_only_what_happened_during_it(honest, event, changes, promise):
    then = honest.ledger[0].at - 100
    forged = honest.entries(event)[0]._replace(
        at=then, asked_at=0 if event == Event.BEGAN else then, **changes
    )
    evidence = replace(honest, ledger=[forged, *honest.ledger])

    assert broken(replace(evidence, losses=[Loss(then - 1, then + 1)])) == []
    assert broken(replace(evidence, losses=[Loss(then + 1, then + 2)])) == [promise]
    assert broken(replace(evidence, losses=[Loss(then - 20, then - 10)])) == [promise]


def test_a_loss_does_not_excuse_a_repeat_of_an_attempt_that_the_database_kept(honest):
    began = honest.entries(Event.BEGAN)[0]
    ledger = [*honest.ledger, began._replace(call_id="again")]

    losses = [Loss(began.at - 1, began.at + 1)]
    assert broken(replace(honest, ledger=ledger, losses=losses)) == ["no finished step repeated"]


@pytest.mark.parametrize(
    ("shape", "name", "is_accepted"), [("counting", "quick", True), ("chain", "a", False)]
)
def test_only_a_local_step_may_begin_during_a_loss_and_be_stored_after_it(honest, shape, name, is_accepted):
    run = run_named(honest, shape)
    stage, (attempt,) = run.stages[name], run.stages[name].attempts
    began = next(each for each in honest.entries(Event.BEGAN) if each.key == (run.id, name, 1))
    delayed = replace(attempt, started_at=attempt.started_at + timedelta(seconds=100))
    run = replace(run, stages={**run.stages, name: replace(stage, attempts=[delayed])})

    losses = [Loss(began.at - 1, began.at + 50)]
    found = broken(replace(honest, runs={**honest.runs, run.id: run}, losses=losses))
    assert found == ([] if is_accepted else ["no stage with two outcomes"])


def test_a_loss_does_not_excuse_a_run_that_was_asked_for_after_it(honest):
    started = honest.entries(Event.STARTED)[0]
    ledger = [*honest.ledger, started._replace(run="gone")]

    losses = [Loss(started.asked_at - 1, started.asked_at - 0.001)]
    assert broken(replace(honest, ledger=ledger, losses=losses)) == ["no acknowledged run lost or doubled"]


def test_the_checker_rejects_a_step_whose_key_changed_after_a_loss(honest):
    then = honest.ledger[0].at - 100
    lost = honest.entries(Event.BEGAN)[0]._replace(at=then, call_id="lost", idempotency_key="another")
    evidence = replace(honest, ledger=[lost, *honest.ledger], losses=[Loss(then - 1, then + 1)])

    assert broken(evidence) == ["every step kept its idempotency key"]


def with_account(evidence, key, **changes):
    accounts = {**evidence.bank.accounts, key: replace(evidence.bank.accounts[key], **changes)}
    return replace(evidence, bank=replace(evidence.bank, accounts=accounts))


def with_bank_run(evidence, run):
    return replace(evidence, bank=replace(evidence.bank, runs={**evidence.bank.runs, run.id: run}))


@pytest.fixture
def payer(honest):
    """The key of the account that made the last three payments, one after another."""
    return honest.bank.orders[-1].payer


def test_the_checker_rejects_money_from_nowhere(honest, payer):
    evidence = with_account(honest, payer, balance=honest.bank.accounts[payer].balance + 1)

    assert broken(evidence) == ["the accounts' total conserved"]


def test_the_checker_rejects_a_transfer_that_took_effect_twice(honest):
    order = next(each for each in honest.bank.orders if each.id == "transfer 2")
    evidence = honest
    for key in (order.payer, order.payee):
        account = honest.bank.accounts[key]
        (line,) = (each for each in account.book if each.transfer == order.id)
        book = [each for one in account.book for each in [one] * (1 + (one is line))]
        evidence = with_account(evidence, key, book=book, balance=account.balance + line.amount)

    assert broken(evidence) == ["each call of an entity took effect once"]


def test_the_checker_rejects_a_repeated_id_that_made_a_second_run(honest):
    twin = replace(next(run for run in honest.bank.runs.values() if run.name == "transfer"), id="twin")

    assert broken(with_bank_run(honest, twin)) == ["each call of an entity took effect once"]


def test_the_checker_rejects_calls_that_ran_out_of_order(honest, payer):
    evidence = with_account(honest, payer, book=honest.bank.accounts[payer].book[::-1])

    assert broken(evidence) == ["each key's calls in order"]


def test_the_checker_rejects_calls_of_a_key_that_overlapped(honest, payer):
    first = min(honest.bank.calls_of(payer), key=lambda run: main_stage(run).attempts[0].started_at)
    evidence = with_bank_run(honest, replace(first, ended_at=first.ended_at + timedelta(seconds=100)))

    assert broken(evidence) == ["no two runs of a key overlapped"]


def test_a_loss_excuses_only_a_transfer_that_was_acknowledged_during_it(honest):
    then = honest.ledger[0].at - 100
    ordered = honest.entries(Event.ORDERED)[0]._replace(run="gone", at=then, asked_at=then)
    evidence = replace(honest, ledger=[ordered, ordered._replace(event=Event.SETTLED), *honest.ledger])

    assert broken(replace(evidence, losses=[Loss(then - 1, then + 1)])) == []
    assert broken(replace(evidence, losses=[Loss(then + 1, then + 2)])) == [
        "every transfer ended as its callers were told"
    ]
