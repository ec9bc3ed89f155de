"""The entity and the workflows that deal with other runs. Each returns what it saw, for the checks to compare."""

import asyncio
from dataclasses import dataclass, field

from perdure import App, Conflict, Failure, workflow

app = App()

OPENING_BALANCE = 100
# How long `reader` and `counter` wait for another message before they end.
_READER_SECONDS, _COUNTER_SECONDS = 0.4, 2.5


@app.entity
@dataclass
class Account:
    """Each method returns the length of the book that it found, and the entries that it added.

    The methods have no return types, since a skipped call gives null, which would then stall its caller.
    """

    balance: int = OPENING_BALANCE
    # Each entry has the id of a transfer, and an amount.
    book: list[list] = field(default_factory=list)

    async def add(self, move: dict):
        found = len(self.book)
        self._enter(move["id"], move["amount"])
        # Both of these failures come after the change, which must then be dropped.
        if self.balance < 0:
            raise Failure("overdrawn")
        if move["is_slow"]:
            await workflow.call("h", move["id"])
        return {"found": found, "added": self.book[found:]}

    async def pay(self, order: dict):
        """Pay another account while holding this one, which is a deadlock if that account is paying this one."""
        found, outcome = len(self.book), "paid"
        self._enter(order["id"], -order["amount"])
        if self.balance < 0:
            raise Failure("overdrawn")
        await asyncio.sleep(order["pause"])
        try:
            await _add(order["to"], order, order["amount"], order["is_slow"])
        except Failure as failure:
            outcome = "deadlock" if isinstance(failure, Conflict) else "failed"
            self._enter(order["id"], order["amount"])
        return {"found": found, "added": self.book[found:], "outcome": outcome}

    def _enter(self, transfer_id, amount):
        self.balance += amount
        self.book.append([transfer_id, amount])


def _add(key, order, amount, is_slow=False):
    move = {"id": order["id"], "amount": amount, "is_slow": is_slow}
    return workflow.entity(Account, key).call(Account.add, move)


@app.workflow
async def transfer(order: dict):
    await _add(order["from"], order, -order["amount"])
    try:
        await _add(order["to"], order, order["amount"], order["is_slow"])
    except (Failure, asyncio.CancelledError):
        await _add(order["from"], order, order["amount"])
        return {"outcome": "failed"}
    return {"outcome": "paid"}


@app.workflow
async def reader(most: int) -> list:
    """Read up to `most` messages, and then work for a while, so that further messages come too late."""
    read = []
    try:
        while len(read) < most:
            read.append(await workflow.wait_for_signal("message", timeout=_READER_SECONDS))
    except TimeoutError:
        pass
    await asyncio.sleep(0.3)
    return read


@app.workflow
async def counter(taken: list) -> list:
    """Answer each call with its payload and its place among the messages, and continue as new after every second."""
    for _ in range(2):
        try:
            message = await workflow.receive({"count": str, "refuse": str}, timeout=_COUNTER_SECONDS)
        except TimeoutError:
            return taken
        taken = [*taken, message.payload]
        if message.name == "refuse":
            message.refuse(Failure(message.payload))
        elif "ignored" not in message.payload:
            message.reply([message.payload, len(taken)])
    return workflow.continue_as_new(taken)


@app.workflow
async def envoy(plan: dict) -> list:
    """Make each planned request of another run. Return each one's mark, and its output or its error."""
    seen, other = [], workflow.get_run(plan["run"])
    for kind, mark in plan["requests"]:
        try:
            if kind == "signal":
                output = (await other.signal("count", mark)).value
            elif kind == "call":
                output = await other.call("count", mark)
            elif kind == "result":
                output = await other.result()
            else:
                output = await _run_errand(mark, cancels=kind == "cancel")
        except Failure as failure:
            seen.append([kind, mark, "error", str(failure)])
        else:
            seen.append([kind, mark, "output", output])
    return seen


async def _run_errand(mark, *, cancels):
    errand = workflow.get_run(
        await workflow.start("h", mark, name="errand", key="e", if_open="queue", labels={"mark": mark})
    )
    await (errand.cancel() if cancels else errand.result())
    return errand.id


HANDLERS = {
    each.name: each for each in (vars(Account)["__perdure_entity__"], transfer, reader, counter, envoy)
}
