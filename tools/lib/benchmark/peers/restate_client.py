# mypy: disable-error-code="import-not-found"
"""Puts Restate under load and prints its speed. It runs in Restate's environment, which mypy cannot see."""

import asyncio
import time
from itertools import cycle

import aiohttp

from lib.benchmark.peers.client import main
from lib.benchmark.workload import Speed, measure

_STARTUP_SECONDS = 60


async def drive(
    seconds: float, pids: list[int], ingress: int, admin: int, endpoint: int, mode: str, steps: int, keys: int
) -> Speed:
    async with aiohttp.ClientSession(raise_for_status=True) as http:

        async def post(port: int, path: str, body: object) -> object:
            async with http.post(f"http://127.0.0.1:{port}/{path}", json=body) as reply:
                return await reply.json()

        async def post_once_ready(port: int, path: str, body: object) -> object:
            deadline = time.monotonic() + _STARTUP_SECONDS
            while True:
                try:
                    return await post(port, path, body)
                except aiohttp.ClientError:
                    if time.monotonic() > deadline:
                        raise
                    await asyncio.sleep(0.2)

        await post_once_ready(admin, "deployments", {"uri": f"http://127.0.0.1:{endpoint}"})
        await post_once_ready(ingress, "bench/step", 0)
        if keys:
            key = cycle(range(keys))
            return await measure(lambda: post(ingress, f"counter/{next(key)}/add", 1), seconds, pids, steps=1)
        return await measure(lambda: post(ingress, f"bench/{mode}", steps), seconds, pids, steps=steps)


if __name__ == "__main__":
    main(drive)
