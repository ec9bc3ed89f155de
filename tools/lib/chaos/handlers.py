"""The handlers that the workers serve.

Each output names the attempt that made it, so the checks can tell if a stage had two outcomes.
"""

import asyncio
import os
import random
import secrets
from functools import partial
from pathlib import Path
from typing import Any

from lib.chaos.ledger import PATH_VARIABLE, Event, Writer
from perdure import App, Context, Failure, Retry, Stage, workflow

# An output has a "value". If a handler made it, it also has that handler's "stage", "attempt" and "call_id".
Output = dict[str, Any]

# An attempt after the first takes this long, so that the late result of the attempt that lost its lease arrives
# while the new attempt is running.
_LINGER_SECONDS = 2.5
COUNTED_STEPS = 6

app = App()


@app.handler
async def add(given: list[Output], ctx: Context) -> Output:
    return await _sum_up(given, ctx, lingers=ctx.attempt > 1)


@app.handler
async def scarce(given: list[Output], ctx: Context) -> Output:
    return await _sum_up(given, ctx)


@app.handler(retry=Retry(max_retries=2, interval=0.05))
async def flaky(given: list[Output], ctx: Context) -> Output:
    return await _sum_up(given, ctx, fails=ctx.attempt <= 2)


@app.handler
async def fan_out(given: list[Output], ctx: Context) -> Output:
    output = await _sum_up(given, ctx, lingers=ctx.attempt > 1)
    ctx.append(Stage(f"part {number}", add, [output], depends_on=[]) for number in range(3))
    return output


@app.handler
async def quick(given: list[Output], ctx: Context) -> Output:
    """Usually short enough to be a local step, and sometimes so slow that it gets a lease of its own."""
    return await _sum_up(given, ctx, seconds=0.08 if random.random() < 0.05 else 0.01)


@app.workflow
async def counting(given: list[Output]) -> Output:
    for _ in range(COUNTED_STEPS):
        given = [await quick(given)]
    return given[0]


@app.workflow
async def gathering(given: list[Output]) -> Output:
    parts = await asyncio.gather(add(given), flaky(given))
    await asyncio.sleep(0.1)
    return await add(list(parts))


@app.workflow
async def listening(given: list[Output]) -> Output:
    first = await add([*given, await workflow.wait_for_signal("go")])
    return await add([first, first, await workflow.wait_for_signal("go")])


async def _sum_up(
    given: list[Output],
    ctx: Context,
    *,
    lingers: bool = False,
    fails: bool = False,
    seconds: float | None = None,
) -> Output:
    call_id = secrets.token_hex(8)
    note = partial(Writer(Path(os.environ[PATH_VARIABLE])).note, call_id=call_id)
    key = (ctx.run_id, ctx.stage, ctx.attempt)
    seen = [*given, *ctx.outputs.values()]

    note(Event.BEGAN, *key, seen, idempotency_key=ctx.idempotency_key)
    try:
        await asyncio.sleep(seconds or (_LINGER_SECONDS if lingers else random.uniform(0.01, 0.2)))
        # A change to the context would end the turn's local steps.
        if ctx.handler != quick.name:
            ctx.values[ctx.stage] = ctx.attempt
        if fails:
            raise Failure("on purpose")
    except BaseException:
        note(Event.RAISED, *key)
        raise

    note(Event.RETURNED, *key)
    value = sum(each["value"] for each in seen) + 1
    return {"value": value, "stage": ctx.stage, "attempt": ctx.attempt, "call_id": call_id}
