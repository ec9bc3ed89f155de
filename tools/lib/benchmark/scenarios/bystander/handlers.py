"""The app that the loads' workers serve.

The environment variable SPARE_HANDLERS is a number of extra handlers to register, which are never called.
"""

import asyncio
import os
import secrets

from lib.benchmark.handlers import counted_text
from perdure import App, Context, Retry, workflow

LINES_PER_STAGE = 10_000
EVENTS_PER_CONTINUATION = 20

app = App()


@app.handler
async def nothing() -> None:
    pass


@app.handler
def log_lines(lines: int, ctx: Context) -> None:
    for number in range(lines):
        ctx.log.info("line %d %s", number, "x" * 100)


@app.handler
async def large_output() -> str:
    return counted_text(0, 2_000_000)


@app.handler(retry=Retry(max_retries=9, interval=0))
async def fail_at_length() -> None:
    raise ConnectionError("the upstream server said: " + "<html>" * 3000)


@app.handler
def renew_token(ctx: Context) -> None:
    ctx.set_secret("token", secrets.token_hex(32))


@app.workflow
async def empty_workflow() -> None:
    pass


@app.workflow
async def gather_children(count: int) -> None:
    await asyncio.gather(*(empty_workflow() for _ in range(count)))


@app.workflow
async def renew_and_start(count: int) -> None:
    for _ in range(count):
        await renew_token()
        await workflow.start(nothing)


@app.workflow
async def entity(events_left: int) -> None:
    """Read `events_left` signals, continuing as new after every few, and then wait for ever."""
    for _ in range(min(events_left, EVENTS_PER_CONTINUATION)):
        await workflow.wait_for_signal("event")
        workflow.log.info("read an event")

    if events_left > 0:
        workflow.continue_as_new(events_left - EVENTS_PER_CONTINUATION)
    await workflow.approval("end")


@app.workflow
async def wait_for_ever() -> None:
    await workflow.wait_for_signal("nothing")


@app.workflow
async def saga(count: int) -> None:
    children = [asyncio.ensure_future(wait_for_ever()) for _ in range(count)]
    await workflow.wait_for_signal("abort")
    for child in children:
        child.cancel()
    await asyncio.gather(*(nothing() for _ in range(count)))


@app.workflow
async def read_acknowledgements(count: int) -> None:
    await workflow.wait_for_signal("go")
    for number in range(count):
        await workflow.wait_for_signal(f"ack-{number}")


def _add_spare_handler(name: str) -> None:
    @app.handler(name=name)
    async def spare() -> None:
        pass


for _number in range(int(os.environ.get("SPARE_HANDLERS", "0"))):
    _add_spare_handler(f"spare-{_number}")
