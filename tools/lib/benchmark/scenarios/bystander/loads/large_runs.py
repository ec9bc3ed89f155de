"""Loads that make, change and delete runs of many stages, many log lines or many bytes."""

import asyncio
import math

from lib.benchmark.scenarios.bystander import handlers
from lib.benchmark.scenarios.bystander.harness import Rig
from lib.benchmark.scenarios.bystander.loads.pipelines import independent
from perdure import Pipeline, Stage


async def life_cycle(rig: Rig, stages: int) -> None:
    pipeline = independent(stages)
    async with rig.measuring("start"):
        run = await rig.client.start(pipeline)

    for change in (run.pause, run.resume, run.cancel, run.rerun):
        async with rig.measuring(change.__name__):
            await change()

    await run.cancel()
    async with rig.measuring("delete"):
        await run.delete()


async def fan_out(rig: Rig, stages: int) -> None:
    """One root, which every other stage depends on."""
    items = (Stage(f"item-{number}", "unserved", depends_on=["root"]) for number in range(1, stages))
    run = await rig.client.start(Pipeline("fan-out").stage("root", handlers.nothing).add(*items))

    async with rig.measuring("result of the root"):
        with rig.add_worker():
            await rig.until_stages(1, "COMPLETED")

    async with rig.measuring("rerun of the root"):
        await run.rerun("root")

    rig.restart_server()
    run = await rig.client.get_run(run.id)
    async with rig.measuring("signal after a restart"):
        await run.signal("unread")


async def five_at_once(rig: Rig, stages: int) -> None:
    pipeline = independent(stages)
    async with rig.measuring("start"):
        runs = await asyncio.gather(*(rig.client.start(pipeline) for _ in range(5)))
    async with rig.measuring("cancel"):
        await asyncio.gather(*(run.cancel() for run in runs))


async def many_starts(rig: Rig, runs: int) -> None:
    pipeline = independent(1000)
    async with rig.measuring():
        await rig.client.start_many([pipeline] * runs)


async def delete_logs(rig: Rig, lines: int) -> None:
    stages = math.ceil(lines / handlers.LINES_PER_STAGE)
    await _run_and_delete(rig, independent(stages, handlers.log_lines, lines // stages))


async def delete_outputs(rig: Rig, outputs: int) -> None:
    await _run_and_delete(rig, independent(outputs, handlers.large_output))


async def _run_and_delete(rig: Rig, pipeline: Pipeline) -> None:
    rig.add_worker()
    async with rig.measuring("write"):
        run = await rig.client.start(pipeline)
        await run.result()
    async with rig.measuring("delete"):
        await run.delete()
