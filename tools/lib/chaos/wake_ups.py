"""Looks for wake-ups that are dropped, which under load a sweep or another run's work would cover up."""

import asyncio
import time
from contextlib import suppress

from lib.chaos.callers import Callers
from lib.chaos.deployment import Deployment
from lib.chaos.ledger import Writer
from lib.chaos.workload import SHAPES, job
from perdure import AsyncClient

# A run takes about a second at most, and a sweep comes every five.
PROMPT_SECONDS = 3

# A busy machine can make one try slow.
_TRIES = 3
_RUN_TIMEOUT_SECONDS = 8


async def time_lone_runs(deployment: Deployment, first_number: int) -> dict[str, float]:
    """The best time of each shape, alone. With two servers, its caller has one and the workers the other."""
    if len(deployment.servers) > 1:
        for worker in deployment.workers:
            worker.links[0].refusing = True
            worker.links[0].cut()

    times: dict[str, float] = {}
    async with AsyncClient(deployment.callers_links[0].address) as client:
        callers = Callers(client, Writer(deployment.ledger), seed=0)
        for number in range(first_number, first_number + len(SHAPES)):
            name = job(number).pipeline.name
            for attempt in range(_TRIES):
                times[name] = await _time(callers, number + attempt * len(SHAPES))
                if times[name] <= PROMPT_SECONDS:
                    break
            else:
                return times
    return times


async def _time(callers: Callers, number: int) -> float:
    began = time.monotonic()
    with suppress(TimeoutError):
        await asyncio.wait_for(callers.call(number), _RUN_TIMEOUT_SECONDS)
    return time.monotonic() - began
