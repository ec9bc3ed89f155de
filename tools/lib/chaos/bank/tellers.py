"""Orders transfers, each from several callers under one id, and records every answer in the ledger."""

import asyncio
import time
from random import Random
from typing import Any

from lib.chaos.bank.accounts import KEYS, OVERDRAWN, Account, Order, transfer
from lib.chaos.ledger import Event, Writer
from perdure import AsyncClient, AsyncRun, RunFailed

# Each of the three kinds of transfer comes once in this many of the other runs.
PERIOD = 48


class Tellers:
    def __init__(self, client: AsyncClient, ledger: Writer, seed: int) -> None:
        self.orders: list[Order] = []
        self._client = client
        self._ledger = ledger
        self._random = Random(f"transfers of {seed}")

    async def transfer(self, number: int) -> None:
        """Make the transfers that go with the run of this number, if any do, and wait for their outcomes."""
        kind, rest = divmod(number % PERIOD, PERIOD // 3)
        if rest:
            return

        one, other = self._random.sample(KEYS, 2)
        async with asyncio.TaskGroup() as tasks:
            if kind == 0:
                tasks.create_task(self._order(one, other, tasks))
                tasks.create_task(self._order(other, one, tasks))
            elif kind == 1:
                await self._order(one, other, tasks, by_workflow=True)
            else:
                # Each is sent once the last is acknowledged, so they wait in the payer's queue in a known order.
                for _ in range(3):
                    await self._order(one, other, tasks)

    async def _order(
        self, payer: str, payee: str, tasks: asyncio.TaskGroup, *, by_workflow: bool = False
    ) -> None:
        """Return once the transfer is acknowledged. The `tasks` repeat it, at once or later, and await its outcome."""
        order = Order(f"transfer {len(self.orders)}", payer, payee, self._random.randint(1, 40))
        self.orders.append(order)

        async def send(pause: float) -> None:
            await asyncio.sleep(pause)
            asked_at = time.time()
            try:
                run = await self._start(order, by_workflow)
            except Exception as error:
                self._ledger.note(Event.SETTLED, "", order.id, detail=_describe(error), asked_at=asked_at)
            else:
                self._ledger.note(Event.ORDERED, run.id, order.id, asked_at=asked_at)
                tasks.create_task(self._await_outcome(order, run, asked_at))

        for _ in range(self._random.randint(0, 2)):
            tasks.create_task(send(self._random.choice([0, 0.1, 1])))
        await send(0)

    async def _start(self, order: Order, by_workflow: bool) -> AsyncRun[Any]:
        if by_workflow:
            return await self._client.start(transfer, order, idempotency_key=order.id)
        return await self._client.entity(Account, order.payer).send(Account.pay, order, id=order.id)

    async def _await_outcome(self, order: Order, run: AsyncRun[Any], asked_at: float) -> None:
        try:
            outcome = await run.result()
        except Exception as error:
            outcome = _describe(error)
        self._ledger.note(Event.SETTLED, run.id, order.id, detail=outcome, asked_at=asked_at)


def _describe(error: Exception) -> str:
    is_overdrawn = isinstance(error, RunFailed) and OVERDRAWN in error.message
    return OVERDRAWN if is_overdrawn else f"{type(error).__name__}: {error}"
