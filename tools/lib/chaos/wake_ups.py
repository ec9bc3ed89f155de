"""Detects lost wake-ups, by timing runs one at a time after the faults have ended.

A wake-up is lost if a stage becomes ready and no waiting worker is told. Under load, another run's work or the
server's periodic search of the database for due work would find that stage, and hide the bug.
"""

import asyncio
import time
from contextlib import suppress

from lib.chaos.callers import Callers
from lib.chaos.deployment import Deployment
from lib.chaos.ledger import Writer
from lib.chaos.workload import SHAPES, job
from perdure import AsyncClient

# A run that takes longer than this has lost a wake-up. A normal run takes about a second at most, while one with a
# lost wake-up waits for the server's next search of the database, which comes every five seconds.
PROMPT_SECONDS = 3

# A busy machine can make a single run slow, so a slow run is tried again.
_TRIES = 3
_RUN_TIMEOUT_SECONDS = 8


async def time_lone_runs(deployment: Deployment, first_number: int) -> dict[str, float]:
    """Run each of the workload's pipelines alone, and return the seconds that its last try took, by its name.

    With two servers, the caller uses one and the workers the other, so that wake-ups must pass between servers.
    """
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
