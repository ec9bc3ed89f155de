"""A workflow that is stopped while it calls an entity either gets the call's result, or the call never runs."""

import asyncio

import pytest
from pydantic import BaseModel

from perdure import Conflict, Failure, Pipeline, Stage, workflow


@pytest.fixture
def Account(timed):
    @timed.app.entity
    class Account(BaseModel):
        balance: int = 100

        async def add(self, amount: int) -> None:
            await asyncio.sleep(10)
            self.balance += amount

        async def hold(self) -> None:
            await asyncio.sleep(100)

        async def pay(self, to: str) -> None:
            self.balance -= 30
            await workflow.entity(Account, to).call(Account.add, 30)

    return Account


@pytest.fixture
def transfer(timed, Account):
    @timed.app.workflow(timeout=200)
    async def transfer(credit_id: str | None):
        await workflow.entity(Account, "ada").call(Account.add, -30)
        try:
            await workflow.entity(Account, "bo").call(Account.add, 30, id=credit_id)
        except asyncio.CancelledError:
            await workflow.entity(Account, "ada").call(Account.add, 30)
            raise

    return transfer


def balances(timed, keys=("ada", "bo")):
    timed.advance(1000)
    return [timed.client.entity("Account", key).state().get("balance", 100) for key in keys]


@pytest.mark.parametrize(
    ("cancel_at", "busy", "credit_id", "expected"),
    [
        pytest.param(5, "ada", None, [100, 100], id="the debit is queued"),
        pytest.param(5, None, None, [100, 100], id="the debit is running"),
        pytest.param(15, "bo", None, [100, 100], id="the credit is queued"),
        pytest.param(15, "bo", "c-1", [70, 130], id="the credit is queued, and others may share its id"),
        pytest.param(15, None, None, [70, 130], id="the credit is running"),
    ],
)
def test_a_cancelled_transfer_keeps_the_total(timed, Account, transfer, cancel_at, busy, credit_id, expected):
    if busy:
        timed.client.entity(Account, busy).send(Account.hold)
    run = timed.start(transfer, credit_id)
    timed.advance(cancel_at)
    run.cancel()
    status = "CANCELLED" if expected == [100, 100] else "COMPLETED"
    assert (balances(timed), run.view().status, run.logs()) == (expected, status, [])


def test_a_cancel_does_not_wait_behind_the_queue_and_a_rerun_calls_again(timed, Account, transfer):
    timed.client.entity(Account, "ada").send(Account.hold)
    run = timed.start(transfer, None)
    run.cancel()
    timed.advance()
    assert run.view().status == "CANCELLED"

    run.rerun("transfer")
    assert balances(timed) == [70, 130]
    assert [each.status for each in timed.client.runs(key="ada")] == ["COMPLETED", "CANCELLED", "COMPLETED"]


def test_a_transfer_that_times_out_keeps_the_total(timed, Account, transfer):
    for _ in range(3):
        timed.client.entity(Account, "bo").send(Account.hold)
    run = timed.start(transfer, None)
    assert (balances(timed), run.view().status) == ([100, 100], "FAILED")


def test_a_cancel_that_waits_for_a_call_says_how_to_end_the_wait(timed, Account, transfer):
    run = timed.start(transfer, None)
    timed.advance(15)
    run.cancel()
    timed.advance()
    [call] = timed.client.runs(key="bo")
    assert f"which is run {call.id}; cancel that call's run too" in run.view().waiting_on

    run.cancel(force=True)
    assert run.view().status == "CANCELLED"


def test_a_method_that_is_cancelled_during_its_last_call_keeps_its_state(timed, Account):
    run = timed.client.entity(Account, "ada").send(Account.pay, "bo")
    timed.advance(5)
    run.cancel()
    assert (balances(timed), run.view().status) == ([70, 130], "COMPLETED")


def test_a_timeout_during_the_last_call_comes_too_late(timed, Account, transfer):
    run = timed.start(Pipeline("pay").add(Stage("pay", "transfer", timeout=15)))
    assert (balances(timed), run.view().status) == ([70, 130], "COMPLETED")


@pytest.mark.parametrize(("goes_on", "status"), [(False, "COMPLETED"), (True, "CANCELLED")])
def test_a_parent_gets_the_result_of_a_child_that_a_cancel_came_too_late_for(
    timed, transfer, goes_on, status
):
    @timed.app.workflow
    async def parent():
        await transfer(None)
        workflow.values["is_paid"] = True
        await asyncio.sleep(100 * goes_on)

    run = timed.start(parent)
    timed.advance(15)
    run.cancel()
    assert (balances(timed), run.view().status, run.view().values) == ([70, 130], status, {"is_paid": True})


def test_a_cancel_that_is_too_late_for_a_workflow_still_cancels_the_stages_after_it(timed, transfer):
    run = timed.start(Pipeline("pay").add(Stage("pay", "transfer")).add(Stage("tell", "echo")))
    timed.advance(15)
    run.cancel()
    assert (balances(timed), run.view().status) == ([70, 130], "CANCELLED")


def test_a_workflows_failed_call_is_rerun_only_through_that_workflow(timed):
    outages = ["the bank is down"]

    @timed.handler
    def audit():
        if outages:
            raise Failure(outages.pop())

    @timed.app.entity
    class Account(BaseModel):
        balance: int = 100

        async def withdraw(self) -> None:
            await audit()
            self.balance -= 30

    @timed.app.workflow
    async def pay():
        await workflow.entity(Account, "ada").call(Account.withdraw)

    run = timed.start(pay)
    [call] = timed.client.runs(key="ada")
    with pytest.raises(Conflict, match=f"run {run.id} made.*rerun that one"):
        timed.client.get_run(call.id).rerun()
    run.rerun()
    assert balances(timed, ["ada"]) == [70]
