"""Loads in which callers read large views of runs."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc

from lib.benchmark.scenarios.bystander import handlers
from lib.benchmark.scenarios.bystander.harness import Harness
from lib.benchmark.scenarios.bystander.loads.pipelines import independent, waiting
from lib.benchmark.support.database import SQLITE
from perdure import RunFailed
from perdure.v1.run_service_pb2 import GetRunRequest

_READERS = 6


async def failed_attempts(harness: Harness, stages: int) -> None:
    """One view of a run whose stages each failed ten times with a long error."""
    harness.add_worker()
    run = await harness.client.start(independent(stages, handlers.fail_at_length))
    with suppress(RunFailed):
        await run.result()

    async with harness.measuring():
        await run.view()


async def overlapping_readers(harness: Harness, writes: int) -> None:
    """Writes of 1 MB, while several callers view a run of 8,000 stages without a pause."""
    viewed, written = await harness.client.start(independent(8000)), await harness.client.start(waiting())
    wal = Path(harness.db.removeprefix(SQLITE) + "-wal")

    async def keep_viewing() -> None:
        """View the run again and again. The replies are not decoded, or this client would be the bottleneck."""
        async with grpc.aio.insecure_channel(harness.address, [("grpc.enable_http_proxy", 0)]) as channel:
            get_run: Any = channel.unary_unary("/perdure.v1.RunService/GetRun")
            while True:
                await get_run(GetRunRequest(run_id=viewed.id).SerializeToString())

    async with harness.measuring() as metrics, asyncio.TaskGroup() as group:
        readers = [group.create_task(keep_viewing()) for _ in range(_READERS)]
        for _ in range(writes):
            await written.signal("unread", "x" * 1_000_000)
            metrics["largest_wal_mb"] = max(metrics.get("largest_wal_mb", 0), wal.stat().st_size / 1e6)
        for reader in readers:
            reader.cancel()
