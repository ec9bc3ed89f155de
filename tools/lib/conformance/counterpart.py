"""The Python workflow and entity that the client under test starts and calls."""

import asyncio

from pydantic import BaseModel

from perdure import App, Failure, workflow

app = App()


@app.workflow
async def tally(total: int) -> int:
    """Add up the numbers that arrive as `add`, and refuse a negative one. End at `stop`."""
    while (message := await workflow.receive({"add": int, "stop": None})).name == "add":
        if message.payload < 0:
            message.refuse(Failure("too small", code="NEGATIVE", details={"least": 0}))
        else:
            total += message.payload
            message.reply(total)
    return total


@app.entity
class Counter(BaseModel):
    total: int = 0

    async def add(self, amount: int) -> int:
        self.total += amount
        if amount < 0:
            raise Failure("too small", code="NEGATIVE", retryable=False)
        return self.total

    async def rest(self, seconds: float) -> int:
        await asyncio.sleep(seconds)
        return self.total
