# mypy: disable-error-code="import-not-found, untyped-decorator"
"""The workload as a Temporal worker. It runs in the peer's environment, whose packages mypy cannot see."""

import asyncio
import sys
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

QUEUE = "bench"

_POLLERS = 16


@activity.defn
async def increment(count: int) -> int:
    return count + 1


@workflow.defn
class Chain:
    @workflow.run
    async def run(self, local: bool, steps: int) -> int:
        execute = workflow.execute_local_activity if local else workflow.execute_activity
        count = 0
        for _ in range(steps):
            count = await execute(increment, count, start_to_close_timeout=timedelta(minutes=2))
        return count


async def work(address: str) -> None:
    worker = Worker(
        await Client.connect(address),
        task_queue=QUEUE,
        workflows=[Chain],
        activities=[increment],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_concurrent_workflow_task_polls=_POLLERS,
        max_concurrent_activity_task_polls=_POLLERS,
    )
    print("connected", flush=True)
    await worker.run()


if __name__ == "__main__":
    asyncio.run(work(sys.argv[1]))
