"""The workload that every engine is measured on: runs of no-op steps in sequence, each result checked.

The other engines' clients import this module in their own virtual environments, so it must not import Perdure.
"""

import asyncio
import math
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from lib.benchmark.support.cpu import cpu_seconds

# The length of the usual run, and of a run as long as workflows tend to be.
STEPS, MANY_STEPS = 3, 30
IN_FLIGHT = 64

_WARM_UP_SECONDS = 0.5
_STALL_SECONDS = 60


@dataclass(frozen=True)
class Speed:
    steps_per_second: float
    latency_ms: float
    p99_latency_ms: float
    cpu_ms_per_step: float
    lone_runs: int
    loaded_steps: int
    steps_done: int


async def measure(
    run_once: Callable[[], Awaitable[object]],
    seconds: float,
    pids: Sequence[int] = (),
    in_flight: int = IN_FLIGHT,
    *,
    steps: int = STEPS,
    around_load: Callable[[], None] = lambda: None,
) -> Speed:
    """Measure latency with one run at a time for half of `seconds`, then throughput with `in_flight` runs for
    `seconds`.

    The CPU time is that of this process and of `pids` during the second part, and `around_load` is called before
    and after that part.
    """

    async def timed_run() -> float:
        start = time.perf_counter()
        if (count := await run_once()) != steps:
            raise RuntimeError(f"a run of {steps} steps counted {count!r}")
        return time.perf_counter() - start

    async def timed_runs(duration: float) -> list[float]:
        end = time.perf_counter() + duration
        async with asyncio.timeout(duration + _STALL_SECONDS):
            times = [await timed_run()]
            while time.perf_counter() < end:
                times.append(await timed_run())
        return times

    warm_up = await timed_runs(_WARM_UP_SECONDS)
    lone = sorted(await timed_runs(seconds / 2))

    around_load()
    cpu_before = cpu_seconds(pids)
    start = time.perf_counter()
    callers = await asyncio.gather(*(timed_runs(seconds) for _ in range(in_flight)))
    elapsed = time.perf_counter() - start
    cpu_used = cpu_seconds(pids) - cpu_before
    around_load()

    loaded_steps = steps * sum(map(len, callers))
    return Speed(
        steps_per_second=loaded_steps / elapsed,
        latency_ms=statistics.median(lone) * 1000,
        p99_latency_ms=lone[math.ceil(len(lone) * 0.99) - 1] * 1000,
        cpu_ms_per_step=cpu_used / loaded_steps * 1000,
        lone_runs=len(lone),
        loaded_steps=loaded_steps,
        steps_done=loaded_steps + steps * (len(warm_up) + len(lone)),
    )
