"""Scenario: how the time of one run grows with its stages, and how long small runs take meanwhile."""

import asyncio
import statistics
import time
from collections.abc import Awaitable
from typing import Any, NamedTuple, TypeVar

from lib.benchmark import handlers, load
from lib.benchmark.results import Result, Samples, figures_of, ratio_of, samples_for
from lib.benchmark.settings import Settings
from lib.benchmark.support import resource_usage
from lib.benchmark.support.deployment import deploy
from lib.benchmark.workload import STEPS
from perdure import AsyncClient, AsyncRun, Pipeline

T = TypeVar("T")

_STAGES = 100_000
_SMALL_RUN_INTERVAL_SECONDS = 0.1
_CHECK_INTERVAL_SECONDS = 0.05
_TIMEOUT_SECONDS = 3600


class _Shape(NamedTuple):
    pipeline: Pipeline
    result: int
    # A small pipeline with the same handler as the large pipeline. The small pipeline's result is STEPS.
    small: Pipeline


def _chain(stages: int) -> _Shape:
    return _Shape(load.chain(length=stages, name="chain"), stages, load.chain())


def _fan_out(stages: int) -> _Shape:
    width = stages - 2
    pipeline = Pipeline("fan-out").stage("split", handlers.split, width).stage("total", handlers.total)
    return _Shape(pipeline, sum(range(width + 1)), load.chain(handlers.echo, STEPS))


def _queued(stages: int) -> _Shape:
    numbers = range(stages - 1)
    return _Shape(load.wide(handlers.echo, numbers), sum(numbers), load.chain(handlers.echo, STEPS))


_SHAPES = {"chain": _chain, "fan-out": _fan_out, "queued": _queued}


def run(settings: Settings) -> Result:
    tenth, full = settings.sizes(_STAGES, least=30)

    rounds = []
    for _ in settings.rounds("large"):
        samples: Samples = {}
        for name, shape in _SHAPES.items():
            for stages in (tenth, full):
                samples |= samples_for(f"{name} of {stages:,}", **_measure(settings, shape(stages), stages))
        rounds.append(samples)

    return Result(
        "one run: a chain, a fan-out that one stage appends and another sums, or the same all queued at its start",
        figures=figures_of(rounds),
        ratios=[
            ratio_of(rounds, "ms_per_stage", f"{name} of {full:,}", f"{name} of {tenth:,}")
            for name in _SHAPES
        ],
        notes=[
            f"A small run of {STEPS} steps with the same handler starts every {_SMALL_RUN_INTERVAL_SECONDS:g} s, "
            "once the large one's stages are all stored.",
            *resource_usage.notes(settings),
        ],
    )


def _measure(settings: Settings, shape: _Shape, stages: int) -> dict[str, float]:
    with deploy(settings) as deployment:
        metrics = asyncio.run(_time(deployment.server.address, shape, stages))
        return metrics | {"server_peak_mib": resource_usage.peak_mib(deployment.server)}


async def _time(address: str, shape: _Shape, stages: int) -> dict[str, float]:
    async with (
        AsyncClient(address, timeout=_TIMEOUT_SECONDS) as client,
        AsyncClient(address, timeout=_TIMEOUT_SECONDS) as others,
    ):
        for each in (client, others):
            await _time_small(each, shape.small)

        start = time.perf_counter()
        large = await _store(client, shape.pipeline, stages)
        result, behind = await _time_small_runs_during(others, shape.small, large.result(_TIMEOUT_SECONDS))
        seconds = time.perf_counter() - start

        if result != shape.result:
            raise RuntimeError(f"a {shape.pipeline.name} of {stages} gave {result!r}, not {shape.result}")

        behind_ms = await asyncio.gather(*behind)
        return {
            "seconds": seconds,
            "ms_per_stage": seconds / stages * 1000,
            "small_median_ms": statistics.median(behind_ms),
            "small_worst_ms": max(behind_ms),
        }


async def _store(client: AsyncClient, pipeline: Pipeline, stages: int) -> AsyncRun[Any]:
    """Start the run, and return once it has all its stages."""
    large = await client.start(pipeline)

    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while True:
        [summary] = await client.runs(name=pipeline.name, limit=1)
        if summary.stage_count == stages:
            return large
        if summary.is_terminal or time.monotonic() > deadline:
            raise RuntimeError(f"a run did not come to have {stages} stages: {summary}")
        await asyncio.sleep(_CHECK_INTERVAL_SECONDS)


async def _time_small_runs_during(
    client: AsyncClient, small: Pipeline, work: Awaitable[T]
) -> tuple[T, list[asyncio.Task[float]]]:
    """Start a small run at fixed intervals until `work` is done.

    Return the result of `work`, and the timing tasks. No run waits for the one before, so a stuck run does not
    reduce the number of samples.
    """
    working = asyncio.ensure_future(work)
    timings = []
    while not working.done():
        timings.append(asyncio.create_task(_time_small(client, small)))
        await asyncio.wait([working], timeout=_SMALL_RUN_INTERVAL_SECONDS)
    return working.result(), timings


async def _time_small(client: AsyncClient, small: Pipeline) -> float:
    start = time.perf_counter()
    started = await client.start(small)
    if (result := await started.result(_TIMEOUT_SECONDS)) != STEPS:
        raise RuntimeError(f"a small run gave {result!r}, not {STEPS}")
    return (time.perf_counter() - start) * 1000
