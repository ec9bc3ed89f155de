"""The standard workload on Perdure, through the calls that a user makes."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from benchmark import handlers
from benchmark.workload import IN_FLIGHT, STEPS, Speed, measure
from perdure import AsyncClient, Handler, Pipeline

RunOnce = Callable[[AsyncClient], Awaitable[object]]


def chain(handler: Handler[Any, Any] = handlers.count, length: int = STEPS) -> Pipeline:
    pipeline = Pipeline("steps")
    for number in range(length):
        pipeline.stage(f"step-{number}", handler)
    return pipeline


def running(work: Pipeline | Handler[Any, Any], input: object = None) -> RunOnce:
    async def run_once(client: AsyncClient) -> object:
        started = await client.start(work, input)
        return await started.result()

    return run_once


PIPELINE = running(chain())
WORKFLOW = running(handlers.count_to, STEPS)


def drive(
    address: str, run_once: RunOnce, seconds: float, pids: Sequence[int] = (), in_flight: int = IN_FLIGHT
) -> Speed:
    async def connected() -> Speed:
        async with AsyncClient(address) as client:
            return await measure(lambda: run_once(client), seconds, pids, in_flight)

    return asyncio.run(connected())
