"""Handlers for worker processes. They write down what they do in a file, which outlives a SIGKILL."""

import asyncio
import ctypes
import multiprocessing
import os
import signal
import subprocess
import time
from pathlib import Path

from perdure import App, Context

app = App()


def note(event, ctx):
    with open(os.environ["LEDGER"], "a") as ledger:
        ledger.write(f"{event} {ctx.run_id} {ctx.stage} {ctx.attempt}\n")


@app.handler
async def count(ctx: Context) -> int:
    note("began", ctx)
    await asyncio.sleep(0.01)
    return sum(ctx.outputs.values()) + 1


@app.handler
async def wait_for_file(path: str, ctx: Context) -> int:
    """Run until the file at `path` exists."""
    note("began", ctx)
    ctx.cancellation.on_cancel(lambda: note(ctx.cancellation.reason, ctx))
    while not Path(path).exists():
        await asyncio.sleep(0.01)
    note("finished", ctx)
    return ctx.attempt


@app.handler
def deaf(ctx: Context) -> None:
    note("began", ctx)
    time.sleep(600)


@app.handler
async def blocks_the_loop(seconds: float, ctx: Context) -> None:
    note("began", ctx)
    time.sleep(seconds)


@app.handler
def kills_its_worker(ctx: Context) -> None:
    note("began", ctx)
    os.kill(os.getpid(), signal.SIGKILL)


@app.handler
def learns_a_secret(secret: str, ctx: Context) -> None:
    ctx.set_secret("token", secret)
    ctx.log.info("got %s", secret)
    ctx.save_progress({"done": 7})
    time.sleep(600)


@app.workflow
async def counts_up(rounds: int) -> int:
    return sum([sum(await asyncio.gather(count(), count())) for _ in range(rounds)])


@app.handler
def holds_the_gil(seconds: int, ctx: Context) -> int:
    note("began", ctx)
    ctypes.PyDLL(None).sleep(seconds)
    return seconds


@app.handler
def uses_pools(rounds: int) -> list[int]:
    """Returns the exit codes of children that were terminated as soon as they had started."""
    forking, codes = multiprocessing.get_context("fork"), []
    for _ in range(rounds):
        with forking.Pool(2) as pool:
            assert pool.map(abs, [-1, -2]) == [1, 2]
        child = forking.Process(target=time.sleep, args=[20])
        child.start()
        child.terminate()
        child.join()
        codes.append(child.exitcode)
    return codes


@app.handler
def runs_a_program(ctx: Context) -> int:
    if ctx.attempt == 1:
        with subprocess.Popen(["sleep", "60"]) as program:
            note("began", ctx)
        raise RuntimeError(f"the program ended with {program.returncode}")
    return ctx.attempt


@app.handler
def crashes_once(crashes: bool, ctx: Context) -> str:
    note(ctx.idempotency_key, ctx)
    if crashes and ctx.attempt == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return ctx.stage


@app.workflow
async def crashes_midway() -> list[str]:
    return [await crashes_once(number == 2) for number in range(4)]
