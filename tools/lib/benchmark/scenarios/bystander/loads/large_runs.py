"""Loads that make, change and delete runs of many stages, many log lines or many bytes."""

import asyncio
import math

from lib.benchmark.scenarios.bystander import handlers
from lib.benchmark.scenarios.bystander.harness import Harness
from lib.benchmark.scenarios.bystander.loads.pipelines import independent
from perdure import Pipeline, Stage


async def life_cycle(harness: Harness, stages: int) -> None:
    pipeline = independent(stages)
    async with harness.measuring("start"):
        run = await harness.client.start(pipeline)

    for change in (run.pause, run.resume, run.cancel, run.rerun):
        async with harness.measuring(change.__name__):
            await change()

    await run.cancel()
    async with harness.measuring("delete"):
        await run.delete()


async def fan_out(harness: Harness, stages: int) -> None:
    """Finish and rerun a root stage on which every other stage depends, then signal the run after a restart."""
    items = (Stage(f"item-{number}", "unserved", depends_on=["root"]) for number in range(1, stages))
    run = await harness.client.start(Pipeline("fan-out").stage("root", handlers.nothing).add(*items))

    async with harness.measuring("result of the root"):
        with harness.add_worker():
            await harness.until_stages(1, "COMPLETED")

    async with harness.measuring("rerun of the root"):
        await run.rerun("root")

    harness.restart_server()
    run = await harness.client.get_run(run.id)
    async with harness.measuring("signal after a restart"):
        await run.signal("unread")


async def five_at_once(harness: Harness, stages: int) -> None:
    pipeline = independent(stages)
    async with harness.measuring("start"):
        runs = await asyncio.gather(*(harness.client.start(pipeline) for _ in range(5)))
    async with harness.measuring("cancel"):
        await asyncio.gather(*(run.cancel() for run in runs))


async def many_starts(harness: Harness, runs: int) -> None:
    pipeline = independent(1000)
    async with harness.measuring():
        await harness.client.start_many([pipeline] * runs)


async def delete_logs(harness: Harness, lines: int) -> None:
    stages = math.ceil(lines / handlers.LINES_PER_STAGE)
    await _run_and_delete(harness, independent(stages, handlers.log_lines, lines // stages))


async def delete_outputs(harness: Harness, outputs: int) -> None:
    await _run_and_delete(harness, independent(outputs, handlers.large_output))


async def _run_and_delete(harness: Harness, pipeline: Pipeline) -> None:
    harness.add_worker()
    async with harness.measuring("write"):
        run = await harness.client.start(pipeline)
        await run.result()
    async with harness.measuring("delete"):
        await run.delete()
