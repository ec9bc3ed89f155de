# mypy: disable-error-code="import-not-found"
"""Puts Temporal under load and prints its speed. It runs in Temporal's environment, which mypy cannot see."""

import uuid

from temporalio.client import Client

from lib.benchmark.peers.client import main
from lib.benchmark.peers.temporal_worker import QUEUE, Chain
from lib.benchmark.workload import Speed, measure


async def drive(seconds: float, pids: list[int], address: str, local: bool, steps: int) -> Speed:
    client = await Client.connect(address)

    async def run_once() -> object:
        return await client.execute_workflow(
            Chain.run, args=[local, steps], id=uuid.uuid4().hex, task_queue=QUEUE
        )

    # The first run is slow, since Temporal has to load its task queue. Do it here, or it would take up the whole
    # warm-up period of `measure`.
    await run_once()
    return await measure(run_once, seconds, pids, steps=steps)


if __name__ == "__main__":
    main(drive)
