"""The app whose runs the first release stored, and which today's code must finish.

The recorded histories replay on this code. A workflow here may change only in ways that ask for the same steps.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

from perdure import App, AwaitApproval, Context, Failure, Poll, Retry, Stage, workflow

HOUR, DAY = 3600, 86400
HOURLY = Retry(max_retries=5, interval=HOUR, backoff="fixed", jitter=False)
CARD, SESSION = "card-4242-4242", "session-of-ada"

app = App()


@dataclass
class World:
    """What the handlers act on. The partner is down until the upgrade, which keeps some of the work open."""

    partner_is_down: bool = False
    effects: list = field(default_factory=list)

    def note(self, attempt, what, *, done=True):
        """`attempt` is a `Context` or a leased task. `what` names one effect, and is unique in its run."""
        self.effects.append(
            {"run": attempt.run_id, "what": what, "key": attempt.idempotency_key, "done": done}
        )

    def call_partner(self, ctx, what):
        self.note(ctx, what, done=not self.partner_is_down)
        if self.partner_is_down:
            raise ConnectionError("the partner is down")
        return what


world = World()


# Handlers


@app.handler
async def effect(what: str, ctx: Context) -> str:
    world.note(ctx, what)
    return what


@app.handler
async def fragile(what: str, ctx: Context) -> str:
    return world.call_partner(ctx, what)


@app.handler(retry=HOURLY)
async def patient(what: str, ctx: Context) -> str:
    return world.call_partner(ctx, what)


@app.handler
async def declined() -> None:
    raise Failure("The card was declined.", code="DECLINED", retryable=False, details={"bank": 51})


@app.handler
async def outputs(ctx: Context) -> dict:
    return dict(ctx.outputs)


@app.handler(poll=Poll("state", equals="delivered", interval=40, timeout=DAY))
async def track(what: str, ctx: Context) -> dict:
    world.note(ctx, what, done=not world.partner_is_down)
    return {"state": "sent" if world.partner_is_down else "delivered"}


@app.handler
async def plan(what: str, ctx: Context) -> str:
    world.note(ctx, what)
    ctx.append(Stage("part", fragile, "part"), Stage("last part", effect, "last part"))
    return what


@app.handler
async def propose(what: str, ctx: Context):
    world.note(ctx, what)
    ctx.append(Stage("proposed", effect, "proposed"))
    return AwaitApproval("Go ahead?", timeout=DAY)


@app.handler(retry=HOURLY)
async def spawn(what: str, ctx: Context) -> str:
    ctx.spawn(Stage("quick", effect, "quick", depends_on=[]), Stage("slow", patient, "slow", depends_on=[]))
    return world.call_partner(ctx, what)


@app.handler(retry=HOURLY)
async def copy_rows(what: str, ctx: Context) -> dict:
    if ctx.progress is None:
        ctx.save_progress({"row": 700})
    world.call_partner(ctx, what)
    return ctx.progress


@app.handler
async def sign_in(ctx: Context) -> str:
    ctx.set_secret("session", SESSION)
    ctx.values["user"] = "ada"
    del ctx.values["guest"]
    ctx.log.warning("signed in with %s", ctx.values["card"])
    return f"opened {SESSION}"


@app.handler
async def values(ctx: Context) -> dict:
    return dict(ctx.values)


@app.handler
async def report(schedule: str, ctx: Context) -> None:
    world.note(ctx, f"{schedule} at {ctx.scheduled_for:%d %H:%M:%S}")


# Workflows that use asyncio


async def gate():
    """Where most workflows are waiting at the upgrade."""
    await workflow.approval("gate")


async def signal_then_effect(name):
    return await effect(await workflow.wait_for_signal(name, str))


@app.workflow
async def sequence(name: str) -> list:
    before = [await effect(f"{name} {number}") for number in (1, 2)]
    named = await effect.options(name="named", labels={"kind": "named"}, priority=3)(f"{name} 3")
    decision = await workflow.approval("gate", "Go on?", timeout=DAY)
    return [*before, named, await effect(f"{name} 4"), decision.by, await outputs.options(reads=effect)()]


@app.workflow
async def gathering() -> list:
    return await asyncio.gather(effect("a"), patient("b"), signal_then_effect("c"), track("d"))


@app.workflow
async def grouping() -> list:
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(workflow.wait_for_signal("never"))
            group.create_task(declined())
    except* Failure:
        await effect("first group failed")

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(step) for step in (effect("a"), patient("b"), signal_then_effect("c"))]
    return [task.result() for task in tasks]


@app.workflow
async def waiting() -> list:
    done, _ = await asyncio.wait([asyncio.create_task(signal_then_effect(name)) for name in "abcdefghij"])
    seen = [await effect(f"saw {task.result()}") for task in done]

    pending = {asyncio.create_task(signal_then_effect(name)) for name in "xyz"}
    while pending:
        done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        seen += [await effect(f"saw {task.result()}") for task in done]
    return [each.removeprefix("saw ") for each in seen]


@app.workflow
async def completing() -> list:
    steps = [signal_then_effect(name) for name in "abcd"]
    return [await effect(f"saw {await step}") for step in asyncio.as_completed(steps)]


@app.workflow
async def completing_a_set() -> list:
    steps = {patient("a"), workflow.approval("legal"), effect("b"), workflow.approval("finance"), effect("c")}
    seen = []
    for step in asyncio.as_completed(steps):
        result = await step
        seen.append(await effect(f"saw {getattr(result, 'by', result)}"))
    return sorted(seen)


@app.workflow
async def timing_out() -> list:
    seen = []
    for name, limit in (("past", 10), ("pending", HOUR)):
        try:
            async with asyncio.timeout(limit):
                await workflow.wait_for_signal("never")
        except TimeoutError:
            seen.append(await effect(name))
    return [*seen, await asyncio.wait_for(effect("in time"), HOUR)]


@app.workflow
async def sleeping() -> float:
    began = workflow.now()
    await asyncio.sleep(10)
    await effect("woke")
    await asyncio.sleep(DAY)
    return (workflow.now() - began).total_seconds()


@app.workflow
async def racing() -> list:
    winners = []
    for _ in range(2):
        tasks = [asyncio.create_task(workflow.wait_for_signal(name, str)) for name in ("left", "right")]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        winners += [await effect(task.result()) for task in done]
    return winners


@app.workflow
async def shielding() -> str:
    payment = asyncio.ensure_future(patient("payment"))
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.shield(payment), 10)
    await effect("told the customer to wait")
    return await payment


@app.workflow
async def listening() -> list:
    queue, items = asyncio.Queue(), []

    async def listen():
        while True:
            queue.put_nowait(await workflow.wait_for_signal("add", str))

    listener = asyncio.create_task(listen())
    while len(items) < 4:
        items.append(await effect(await queue.get()))
    listener.cancel()
    return items


@app.workflow
async def limiting() -> list:
    semaphore = asyncio.Semaphore(2)

    async def limited(step, what):
        async with semaphore:
            return await step(what)

    return await asyncio.gather(*map(limited, (effect, patient, patient, effect), "abcd"))


# Workflows that use the rest of `workflow`


@app.workflow
async def child(name: str) -> str:
    await effect(f"{name} reserved")
    return await patient(f"{name} charged")


@app.workflow
async def middle(name: str) -> str:
    return await child(name)


@app.workflow
async def parent() -> list:
    return await asyncio.gather(child("ada"), child("bob"), middle("cy"))


@app.workflow
async def counting(count: int) -> int:
    await effect(f"round {count}")
    workflow.values["round"] = count
    await workflow.wait_for_signal("next")
    if count < 4:
        workflow.continue_as_new(count + 1)
    return count


@app.workflow
async def billing(month: int) -> str:
    charged = await (patient if month == 2 else effect)(f"month {month}")
    if month < 3:
        workflow.continue_as_new(month + 1)
    return charged


@app.workflow
async def subscribing() -> list:
    """Its own step is stored before its child continues as new, and another is stored after."""
    before = asyncio.create_task(patient("before the child"))
    last_month = asyncio.create_task(billing(0))
    await asyncio.sleep(10)
    return await asyncio.gather(before, last_month, patient("after the child"))


@app.workflow
async def patching() -> list:
    first = await effect("new" if workflow.patched("change") else "old")
    await gate()
    return [first, await effect("later" if workflow.patched("later") else "not later")]


async def patching_before_the_change() -> list:
    first = await effect("old")
    await gate()
    return [first]


@app.workflow
async def patching_twice() -> list:
    first = await effect(f"first {workflow.patched('change')}")
    await workflow.wait_for_signal("go")
    second = await effect(f"second {workflow.patched('change')}")
    await gate()
    return [first, second]


async def patching_twice_before_the_change() -> list:
    await effect("first False")
    await workflow.wait_for_signal("go")
    return []


@app.workflow
async def patch_removed() -> str:
    await effect("new")
    await gate()
    return await effect("end")


async def patch_not_yet_removed() -> str:
    await effect("new" if workflow.patched("change") else "old")
    await gate()
    return await effect("end")


@app.workflow
async def publishing() -> dict:
    workflow.values["state"] = "reserved"
    workflow.values["items"].append("lamp")
    workflow.log.info("reserved with %s", workflow.values["card"])
    await effect(f"reserved with {workflow.values['card']}")
    del workflow.values["guest"]
    await gate()
    workflow.values["state"] = "shipped"
    workflow.log.info("shipped")
    return await values()


@app.workflow
async def starting() -> bool:
    first = await workflow.start(effect, "started at once")
    second = await workflow.start(child, "started late", delay=HOUR, labels={"by": "starting"})
    await gate()
    return len({first, second, await workflow.start(effect, "started afterwards")}) == 3


@app.workflow
async def drawing() -> list:
    def draw():
        return f"{workflow.uuid()} {workflow.random()}"

    before = await effect(f"{draw()} {workflow.now()} {workflow.run_id}")
    await gate()
    return [before, await effect(draw())]


@app.workflow
async def catching() -> list:
    caught = []
    for step in (
        declined,
        lambda: workflow.approval("refused"),
        lambda: workflow.approval("late", timeout=10),
    ):
        try:
            await step()
        except Failure as failure:
            caught.append(await effect(f"{failure.code} {failure.details}"))
    await gate()
    return caught


# Workflows that are cancelled, stall, fail or time out


@app.workflow
async def compensating(waits_on: str) -> None:
    await effect("reserved")
    try:
        await (gate() if waits_on == "gate" else workflow.call(waits_on, "shipped"))
    except asyncio.CancelledError:
        await effect("released")
        await patient("refunded")
        raise


@app.workflow
async def compensating_parent() -> None:
    try:
        await compensating("gate")
    except asyncio.CancelledError:
        await effect("parent cleaned up")
        raise


@app.workflow
async def shield_cut_by_cancel() -> None:
    """The release's cancel ended the shielded step, so the code asked for it again."""
    try:
        await asyncio.shield(workflow.call("unserved"))
    except asyncio.CancelledError:
        await patient("asked again")
        raise


@app.workflow
async def stalling() -> str:
    await effect("first")
    await gate()
    return await effect("second")


async def stalling_in_a_bad_deploy() -> str:
    return await effect("another")


@app.workflow
async def turning() -> str:
    return await stalling.fn()


@app.workflow
async def failing() -> list:
    return [await effect("reserved"), await fragile("charged"), await effect("shipped")]


@app.workflow
async def failing_parent() -> list:
    return [await effect("parent began"), *await failing()]


@app.workflow
async def failing_after_the_gate() -> str:
    await gate()
    return await fragile("charged")


@app.workflow
async def failing_and_compensating() -> str:
    await effect("reserved")
    try:
        return await fragile("charged")
    except Failure:
        await effect("released")
        raise


@app.workflow(retry=HOURLY)
async def retrying(name: str) -> list:
    return [await workflow.wait_for_signal("order", str), await fragile(f"{name} charged")]


@app.workflow(retry=HOURLY)
async def retrying_after_a_step() -> list:
    return await failing.fn()


@app.workflow
async def paying_late(name: str) -> str:
    await gate()
    return await fragile(f"{name} charged")


@app.workflow
async def retrying_parent() -> list:
    """One child's retry has removed its step, whose name the other child asks for after the upgrade."""
    return await asyncio.gather(retrying("ada"), paying_late("bob"))


@app.workflow(timeout=HOUR)
async def limited_in_time() -> str:
    return await stalling.fn()


# Workflows whose past depends on what only the first release did


@app.workflow
async def caught_a_bad_signal() -> list:
    try:
        first = await workflow.wait_for_signal("amount", int)
    except Failure as failure:
        first = await effect(failure.code)
    return [first, await workflow.wait_for_signal("amount", int)]


@app.workflow
async def caught_an_unfit_output() -> str:
    try:
        seen = await workflow.call("effect", "not a number", returns=int)
    except Failure as failure:
        seen = await effect(failure.code)
    await gate()
    return seen


@app.workflow
async def forgot_an_await() -> str:
    effect("forgotten")
    if workflow.approval("forgotten"):
        await effect("paid")
    await gate()
    return await effect("end")


@app.workflow
async def lost_a_task() -> str:
    async def background():
        await effect("in the background")
        raise KeyError("nobody takes this")

    task = asyncio.create_task(background())
    await asyncio.sleep(10)
    await effect(f"went on, {task.done()}")
    await gate()
    return await effect("end")


@app.workflow
async def continued_in_a_task() -> str:
    async def background():
        workflow.continue_as_new()

    task = asyncio.create_task(background())
    await effect("began")
    await effect(f"went on, {task.done()}")
    await gate()
    return await effect("end")


@app.workflow
async def read_the_clock() -> str:
    began = datetime.now()
    await effect("began")
    await gate()
    workflow.log.debug("took %s", datetime.now() - began)
    return await effect("end")


@app.workflow
async def missed_a_timeout() -> str:
    try:
        seen = await workflow.wait_for_signal("never", timeout=10)
    except TimeoutError:
        seen = await effect("as TimeoutError")
    except Failure:
        seen = await effect("as Failure")
    await gate()
    return seen


class OutOfStock(Failure):
    pass


@app.handler
async def pick() -> None:
    raise OutOfStock("There are none left.")


@app.workflow
async def missed_a_subclass() -> str:
    try:
        seen = await pick()
    except OutOfStock:
        seen = await effect("as OutOfStock")
    except Failure:
        seen = await effect("as Failure")
    await gate()
    return seen


@dataclass
class Approved:
    by: str


@dataclass
class Declined:
    by: str


@app.handler
async def review() -> Approved | Declined:
    return Declined("risk")


@app.workflow
async def mistook_a_twin() -> str:
    seen = await effect(type(await review()).__name__)
    await gate()
    return seen


@app.workflow
async def read_signals_by_name() -> list:
    """Both signals were waiting when it asked, and it got them in the order of its waits."""
    await workflow.wait_for_signal("go")
    steps = [workflow.wait_for_signal(name, str) for name in ("left", "right")]
    seen = [await effect(await step) for step in asyncio.as_completed(steps)]
    await gate()
    return seen


# The code of the two deploys before the upgrade, where it differs from the code above.
FIRST_DEPLOY = {
    patching: patching_before_the_change,
    patching_twice: patching_twice_before_the_change,
    patch_removed: patch_not_yet_removed,
}
SECOND_DEPLOY = {stalling: stalling_in_a_bad_deploy}
