"""The app that the benchmark's worker serves."""

import time

from perdure import App, Context, Stage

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
