"""The entity and the workflow that move money. They join the app of the other handlers, which the workers serve."""

import asyncio
import random
from dataclasses import dataclass, field

from lib.chaos.handlers import app
from perdure import Conflict, Failure, workflow

KEYS = "abcdef"
OPENING_BALANCE = 100
OVERDRAWN = "overdrawn"


@dataclass
class Order:
    id: str
    payer: str
    payee: str
    amount: int


@dataclass
class Line:
    """One change of a balance, with the ids of its transfer and of the call that made it."""

    transfer: str
    run: str
    amount: int


@app.handler
async def clear() -> None:
    """Keep the payer's key for a while, so that a payment in the other direction can meet this one."""
    await asyncio.sleep(random.uniform(0.02, 0.1))


@app.entity
@dataclass
class Account:
    balance: int = OPENING_BALANCE
    book: list[Line] = field(default_factory=list)

    async def withdraw(self, order: Order) -> None:
        self._enter(order, -order.amount)

    async def deposit(self, order: Order) -> None:
        self._enter(order, order.amount)

    async def pay(self, order: Order) -> str:
        """Pay while holding this account. If the payee is waiting for this account, take the money back."""
        self._enter(order, -order.amount)
        await clear()
        try:
            await workflow.entity(Account, order.payee).call(Account.deposit, order)
        except Conflict:
            self._enter(order, order.amount)
            return "deadlock"
        return "paid"

    def _enter(self, order: Order, amount: int) -> None:
        self.balance += amount
        self.book.append(Line(order.id, workflow.run_id, amount))
        # The failure comes after the change, which must then be dropped.
        if self.balance < 0:
            raise Failure(OVERDRAWN)


@app.workflow
async def transfer(order: Order) -> str:
    await workflow.entity(Account, order.payer).call(Account.withdraw, order)
    await workflow.entity(Account, order.payee).call(Account.deposit, order)
    return "paid"
