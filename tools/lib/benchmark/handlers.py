"""The app that the benchmark's worker serves."""

import asyncio
import random
import time
from dataclasses import dataclass
from functools import cache

from pydantic import BaseModel

from perdure import App, AsyncClient, Context, Stage, workflow

SLOW_STEP_SECONDS = 0.02

app = App()


@app.handler
async def count(ctx: Context) -> int:
    """Return one more than the output of the stage before."""
    counted: int = sum(ctx.outputs.values())
    return counted + 1


@app.handler
def count_on_a_thread(ctx: Context) -> int:
    return 1 + int(sum(ctx.outputs.values()))


@app.handler
async def count_in_text(size: int, ctx: Context) -> str:
    """Like `count`, with a payload of `size` characters.

    The first character is the count, and the rest is passed on.
    """
    text: str = next(iter(ctx.outputs.values()), None) or counted_text(0, size)
    return f"{int(text[0]) + 1}{text[1:]}"


@cache
def counted_text(counted: int, size: int) -> str:
    """Return `size` characters that begin with `counted`. The rest is random, so a database can't compress it."""
    return f"{counted}{random.Random(0).randbytes(size).hex()}"[:size]


@app.handler
async def context_length(ctx: Context) -> int:
    return len(ctx.values.get("text", ""))


@app.handler
async def hold_lease() -> None:
    await asyncio.Event().wait()


@app.handler
def split(width: int, ctx: Context) -> int:
    ctx.append(Stage(f"item-{number}", echo, number, depends_on=[]) for number in range(1, width + 1))

    # The `total` stage adds this output to those of the appended stages, so return 0.
    return 0


@app.handler
async def echo(number: int) -> int:
    return number


@app.handler
async def clock() -> float:
    """Return the time. The client, the server and the worker are on one machine, so they share the clock."""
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


@app.handler
def increment_on_a_thread(number: int) -> int:
    return number + 1


@app.handler
async def increment_slowly(number: int) -> int:
    await asyncio.sleep(SLOW_STEP_SECONDS)
    return number + 1


@app.workflow
async def count_with(request: tuple[str, int]) -> int:
    """Take this many steps with the handler of this name, logging a line before each if the name is empty."""
    (name, steps), counted = request, 0
    for _ in range(steps):
        if not name:
            workflow.log.info("counted %d", counted)
        counted = await app.handlers[name or increment.name](counted)
    return counted


class Line(BaseModel):
    product: str
    quantity: int
    price: float


class Order(BaseModel):
    """About 2 KB of JSON."""

    revision: int
    lines: list[Line]


@app.handler
async def revise(order: Order) -> Order:
    return Order(revision=order.revision + 1, lines=order.lines)


@app.workflow
async def count_in_models(steps: int) -> int:
    lines = [Line(product=f"product-{number}", quantity=number, price=9.5) for number in range(40)]
    order = Order(revision=0, lines=lines)
    for _ in range(steps):
        order = await revise(order)
    return order.revision


@cache
def _client(address: str) -> AsyncClient:
    return AsyncClient(address)


@app.handler
async def ping(request: tuple[str, int], ctx: Context) -> None:
    """Send the next number to this run as a signal, through the server at this address."""
    address, counted = request
    run = await _client(address).get_run(ctx.run_id)
    await run.signal("pong", counted + 1)


@app.workflow
async def ping_pong(request: tuple[str, int]) -> int:
    (address, steps), counted = request, 0
    for _ in range(steps):
        await ping((address, counted))
        counted = await workflow.wait_for_signal("pong", int)
    return counted


@dataclass(frozen=True)
class Tally:
    count: int
    seconds: float


@app.workflow
async def count_then_wait(steps: int) -> Tally:
    """Take the steps, then wait for a signal.

    The steps are timed with `workflow.now`, so a replay reports how long they took the first time.
    """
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


@app.entity
class Counter(BaseModel):
    total: int = 0

    async def add(self, amount: int) -> int:
        self.total += amount
        return amount


@app.workflow
async def answering() -> None:
    """Answer each call with its payload. This continues as new now and then, as a long-lived workflow should."""
    for _ in range(500):
        message = await workflow.receive("add", int)
        message.reply(message.payload)
    workflow.continue_as_new()


@app.handler
async def emit_times(plan: tuple[int, float], ctx: Context) -> None:
    """Emit the time so many times, at this interval in seconds."""
    count, interval = plan
    began = time.monotonic() + random.uniform(0, interval)
    for number in range(count):
        await asyncio.sleep(began + number * interval - time.monotonic())
        ctx.emit(time.time())


@app.handler
def emit_words(count: int, ctx: Context) -> None:
    for number in range(count):
        ctx.emit(f"word {number} ")
