# mypy: disable-error-code="import-not-found, untyped-decorator"
"""The workload as a Restate service. It runs in the peer's environment, whose packages mypy cannot see."""

import restate

service = restate.Service("bench")


async def increment(count: int) -> int:
    return count + 1


@service.handler()
async def step(ctx: restate.Context, count: int) -> int:
    return count + 1


@service.handler()
async def inline(ctx: restate.Context, steps: int) -> int:
    count = 0
    for number in range(steps):
        count = await ctx.run_typed(f"step-{number}", increment, count=count)
    return count


@service.handler()
async def dispatched(ctx: restate.Context, steps: int) -> int:
    count = 0
    for _ in range(steps):
        count = await ctx.service_call(step, count)
    return count


counter = restate.VirtualObject("counter")


@counter.handler()
async def add(ctx: restate.ObjectContext, amount: int) -> int:
    ctx.set("total", (await ctx.get("total") or 0) + amount)
    return amount


app = restate.app([service, counter])
