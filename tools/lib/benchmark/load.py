"""The standard workload on Perdure, through the calls that a user makes."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

from lib.benchmark import handlers
from lib.benchmark.workload import IN_FLIGHT, STEPS, Speed, measure
from perdure import AsyncClient, Handler, Pipeline, Stage

RunOnce = Callable[[AsyncClient], Awaitable[object]]


def chain(
    handler: Handler[Any, Any] = handlers.count,
    input: object = None,
    length: int = STEPS,
    name: str = "steps",
) -> Pipeline:
    pipeline = Pipeline(name)
    for number in range(length):
        pipeline.stage(f"step-{number}", handler, input)
    return pipeline


def wide(
    handler: Handler[Any, Any], inputs: Iterable[object], values: Mapping[str, object] | None = None
) -> Pipeline:
    """Return a pipeline with an independent stage for each input, and a last stage that sums their outputs."""
    stages = [Stage(f"item-{number}", handler, input, depends_on=[]) for number, input in enumerate(inputs)]
    pipeline = Pipeline("wide", values=values).add(*stages)
    return pipeline.stage("total", handlers.total, depends_on=[stage.name for stage in stages])


def running(work: Pipeline | Handler[Any, Any], input: object = None) -> RunOnce:
    async def run_once(client: AsyncClient) -> object:
        started = await client.start(work, input)
        return await started.result()

    return run_once


PIPELINE = running(chain())


def drive(
    address: str,
    run_once: RunOnce,
    seconds: float,
    pids: Sequence[int] = (),
    steps: int = STEPS,
    in_flight: int = IN_FLIGHT,
    **access: Any,
) -> Speed:
    async def connected() -> Speed:
        async with AsyncClient(address, **access) as client:
            return await measure(lambda: run_once(client), seconds, pids, in_flight, steps=steps)

    return asyncio.run(connected())
