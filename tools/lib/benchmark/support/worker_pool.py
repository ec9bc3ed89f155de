"""A process of the `workers` scenario. It takes ADDRESS and COUNT, and runs that many workers until killed."""

import asyncio
import os
import sys

from lib.benchmark.handlers import app
from perdure import Worker


async def serve(address: str, count: int) -> None:
    workers = [Worker(app, address, worker_id=f"{os.getpid()}-{number}") for number in range(count)]
    await asyncio.gather(*(worker.run() for worker in workers))


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], int(sys.argv[2])))
