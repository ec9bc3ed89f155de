"""The app that the benchmark's worker serves."""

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
def total(ctx: Context) -> int:
    return sum(ctx.outputs.values())
