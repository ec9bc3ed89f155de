"""An app that both the first release's workers and today's can serve, on a real clock.

Each workflow has three parts, which the approvals "first" and "second" separate. A test replaces the worker
at each approval, so every part is replayed by a worker that may not be the one that ran it.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from zoneinfo import ZoneInfo

from perdure import App, Context, Failure, Retry, Stage, workflow

app = App()


@dataclass
class Approved:
    by: str


@dataclass
class Declined:
    by: str


@dataclass
class Order:
    due: datetime
    items: set[str] = field(default_factory=set)


@app.handler
async def echo(what: str, ctx: Context) -> str:
    ctx.log.info(what)
    return what


@app.handler
async def fail_once(what: str, ctx: Context) -> str:
    """Fails until the run's context has `mended`, which this sets. Every attempt logs its idempotency key."""
    ctx.log.info("key %s", ctx.idempotency_key)
    if not ctx.values.get("mended"):
        ctx.values["mended"] = True
        raise Failure("the partner is down", code="DOWN")
    return what


@app.handler
async def hang() -> None:
    await asyncio.Event().wait()


@app.handler
async def review() -> Approved | Declined:
    return Declined("risk")


@app.handler
async def reschedule(order: Order) -> Order:
    return Order(datetime(2030, 3, 30, 12, tzinfo=ZoneInfo("Europe/Berlin")), order.items)


@app.handler
async def plan(ctx: Context) -> str:
    ctx.set_secret("session", "session-of-ada")
    ctx.save_progress({"done": 1})
    ctx.spawn(Stage("spawned", echo, "spawned"))
    ctx.append(Stage("appended", echo, "appended"))
    return "opened session-of-ada"


@app.handler(retry=Retry(interval=0.01))
async def flaky(ctx: Context) -> int:
    if ctx.attempt == 1:
        raise ConnectionError("try again")
    return ctx.attempt


@app.handler
async def outputs(ctx: Context) -> dict:
    return dict(ctx.outputs)


@app.workflow
async def signalled() -> list:
    seen = [await workflow.wait_for_signal("early", str)]
    await workflow.approval("first")
    try:
        await workflow.wait_for_signal("amount", int)
    except Failure as failure:
        seen.append(await echo(failure.code))
    seen.append(await workflow.wait_for_signal("amount", int))
    await workflow.approval("second")
    return seen


@app.workflow
async def compensating() -> None:
    await echo("reserved")
    try:
        await workflow.approval("first")
        await asyncio.gather(hang(), asyncio.sleep(3600))
    except asyncio.CancelledError:
        await echo("released")
        await workflow.approval("second")
        await echo("refunded")
        raise


@app.workflow
async def shielding() -> None:
    """Under the first release's rules, a shield does not keep a step from the run's cancellation."""
    await workflow.approval("first")
    try:
        await asyncio.shield(hang())
    except asyncio.CancelledError:
        await echo("cleaned up")
        await workflow.approval("second")
        raise


@app.workflow
async def cleaning_up() -> None:
    """The cancellation comes during a `finally` block, whose steps only today's workers mark as clean-up."""
    await workflow.approval("first")
    try:
        try:
            await echo("worked")
        finally:
            await hang.options(timeout=2)()
    except (Failure, asyncio.CancelledError):
        pass
    with suppress(asyncio.CancelledError):
        await workflow.approval("second")
        return
    await workflow.approval("second")


@app.workflow
async def timing_out() -> list:
    await workflow.approval("first")
    seen = []
    try:
        await asyncio.wait_for(hang(), 0.2)
    except TimeoutError:
        seen.append(await echo("by asyncio"))
    try:
        await hang.options(timeout=0.2)()
    except TimeoutError:
        seen.append(await echo("as TimeoutError"))
    except Failure:
        seen.append(await echo("as Failure"))
    await workflow.approval("second")
    return seen


@app.workflow(timeout=2)
async def overdue() -> None:
    try:
        await workflow.wait_for_signal("never")
    finally:
        await echo("cleaned up")
        await workflow.approval("first")
        await workflow.approval("second")


@app.workflow(retry=Retry(interval=0.01))
async def retrying() -> list:
    reserved = await echo("reserved")
    await workflow.approval("first")
    charged = await fail_once("charged")
    await workflow.approval("second")
    return [reserved, charged]


@app.workflow
async def failing() -> list:
    seen = [await echo("reserved"), await fail_once("charged")]
    await workflow.approval("second")
    return seen


@app.workflow
async def continuing(count: int) -> int:
    await echo(f"round {count}")
    if count == 1:
        await workflow.approval("first")
        workflow.values["round"] = count
        await workflow.approval("second")
    if count < 2:
        workflow.continue_as_new(count + 1)
    return count + workflow.values["round"]


@app.workflow
async def child(name: str) -> str:
    if name == "slow":
        await workflow.approval("first")
    return await echo(name)


@app.workflow
async def parent() -> list:
    seen = [*await asyncio.gather(child("quick"), child("slow")), await child("late")]
    await workflow.approval("second")
    return seen


@app.workflow
async def typed() -> list:
    """Today's workers write hints that tell the two classes apart and keep the zone. The release ignores hints."""
    await workflow.approval("first")
    order = await reschedule(Order(workflow.now(), {"lamp"}))
    seen = [await echo(type(await review()).__name__), await echo(str(order.due.tzinfo))]
    await workflow.approval("second")
    return seen
