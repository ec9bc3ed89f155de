"""The app that the benchmark's worker serves."""

import asyncio
import time
from dataclasses import dataclass

from perdure import App, Context, Stage, workflow

app = App()


@app.handler
async def count(ctx: Context) -> int:
    """One more than the stage before."""
    counted: int = sum(ctx.outputs.values())
    return counted + 1


@app.handler
def split(width: int, ctx: Context) -> int:
    ctx.append(Stage(f"item-{number}", echo, number, depends_on=[]) for number in range(1, width + 1))

    # This output is among those that `total` sums.
    return 0


@app.handler
async def echo(number: int) -> int:
    return number


@app.handler
async def clock() -> float:
    """When it ran, by the one clock that the client, the server and the worker share."""
    return time.time()


@app.handler
def total(ctx: Context) -> int:
    return sum(ctx.outputs.values())


@app.handler
async def increment(number: int) -> int:
    return number + 1


@app.workflow
async def count_to(steps: int) -> int:
    return await _count_in_steps(steps)


@dataclass(frozen=True)
class Tally:
    count: int
    seconds: float


@app.workflow
async def count_then_wait(steps: int) -> Tally:
    """The steps are timed by the history's clock, so a replay reports how long they first took."""
    start = workflow.now()
    counted = await _count_in_steps(steps)
    elapsed = workflow.now() - start

    await workflow.wait_for_signal("wake")
    return Tally(counted, elapsed.total_seconds())


@app.workflow
async def gather_echoes(width: int) -> list[int]:
    return await asyncio.gather(*(echo(number) for number in range(width)))


@app.workflow
async def wait_then_echo(number: int) -> int:
    await workflow.wait_for_signal("wake")
    return await echo(number)


async def _count_in_steps(steps: int) -> int:
    counted = 0
    for _ in range(steps):
        counted = await increment(counted)
    return counted
