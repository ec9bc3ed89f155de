"""The workload that every engine is measured on: runs of no-op steps in sequence, each result checked.

Peers import this from their own environments, so it uses only the standard library.
"""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

STEPS = 3
IN_FLIGHT = 64

_WARM_UP_SECONDS = 0.5
_STALL_SECONDS = 60


@dataclass(frozen=True)
class Speed:
    steps_per_second: float
    latency_ms: float


async def measure(run_once: Callable[[], Awaitable[object]], seconds: float) -> Speed:
    """Time lone runs for half of `seconds`, then keep `IN_FLIGHT` going for `seconds`."""

    async def timed_run() -> float:
        start = time.perf_counter()
        if (count := await run_once()) != STEPS:
            raise RuntimeError(f"a run of {STEPS} steps counted {count!r}")
        return time.perf_counter() - start

    async def timed_runs(duration: float) -> list[float]:
        end = time.perf_counter() + duration
        async with asyncio.timeout(duration + _STALL_SECONDS):
            times = [await timed_run()]
            while time.perf_counter() < end:
                times.append(await timed_run())
        return times

    await timed_runs(_WARM_UP_SECONDS)
    latency = statistics.median(await timed_runs(seconds / 2))

    start = time.perf_counter()
    callers = await asyncio.gather(*(timed_runs(seconds) for _ in range(IN_FLIGHT)))
    elapsed = time.perf_counter() - start

    return Speed(steps_per_second=STEPS * sum(map(len, callers)) / elapsed, latency_ms=latency * 1000)
