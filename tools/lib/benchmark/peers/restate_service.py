# mypy: disable-error-code="import-not-found, untyped-decorator"
"""The workload as a Restate service. It runs in the peer's environment, whose packages mypy cannot see."""

import restate

from lib.benchmark.workload import STEPS

service = restate.Service("bench")


async def increment(count: int) -> int:
    return count + 1


@service.handler()
async def step(ctx: restate.Context, count: int) -> int:
    return count + 1


@service.handler()
async def inline(ctx: restate.Context, count: int) -> int:
    for number in range(STEPS):
        count = await ctx.run_typed(f"step-{number}", increment, count=count)
    return count


@service.handler()
async def dispatched(ctx: restate.Context, count: int) -> int:
    for _ in range(STEPS):
        count = await ctx.service_call(step, count)
    return count


app = restate.app([service])
