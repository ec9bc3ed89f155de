"""A workflow that is stopped while it calls an entity either gets the call's result, or the call never runs."""

import asyncio

import pytest
from pydantic import BaseModel

from perdure import workflow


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
            try:
                await workflow.entity(Account, to).call(Account.add, 30)
            except asyncio.CancelledError:
                await workflow.entity(Account, "audit").call(Account.add, 1)
                raise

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
    assert (balances(timed), run.view().status, run.logs()) == (expected, "CANCELLED", [])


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


def test_a_cancelled_method_is_told_even_if_it_would_have_returned_after_its_call(timed, Account):
    run = timed.client.entity(Account, "ada").send(Account.pay, "bo")
    timed.advance(5)
    run.cancel()
    assert balances(timed, ["bo", "audit"]) == [130, 101]
