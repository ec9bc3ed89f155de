"""The course of a trial: load under faults, time to recover, a calm, and the gathering of evidence."""

import asyncio
import time
from typing import NamedTuple

from mayhem.callers import Callers
from mayhem.calm import time_lone_runs
from mayhem.deployment import Deployment, addresses
from mayhem.evidence import Evidence, read_runs
from mayhem.ledger import Reader, Writer
from mayhem.storm import Storm
from mayhem.workload import POLICY
from perdure import AsyncClient

# So long that the SDK's own repeats carry every call through, and the callers need none of their own.
_CALL_SECONDS = 300
_RECOVERY_SECONDS = 90
_READING_SECONDS = 300
_PROGRESS_SECONDS = 30


class Trial(NamedTuple):
    evidence: Evidence
    storm: Storm
    fault_seconds: float
    recovery_seconds: float


async def hold(deployment: Deployment, runs: int, least_hits: int, seed: int) -> Trial:
    ledger = Reader(deployment.ledger)

    async with AsyncClient(addresses(deployment.callers_links), timeout=_CALL_SECONDS) as client:
        await client.policies.put(POLICY)
        callers = Callers(client, Writer(deployment.ledger), seed)
        storm = Storm(deployment, ledger, seed, least_hits, share_done=lambda: callers.answered / runs)
        progress = asyncio.create_task(_show_progress(callers, storm))

        began = time.monotonic()
        with storm:
            await callers.offer(runs, storm.seconds_left, began + 3 * storm.seconds_left() + 60 + runs / 20)
        mended = time.monotonic()
        await callers.finish(_RECOVERY_SECONDS)
        recovered = time.monotonic()
        progress.cancel()

        lone_run_seconds = await time_lone_runs(deployment, first_number=callers.offered)
        views = await asyncio.wait_for(read_runs(client), _READING_SECONDS)

    evidence = Evidence(
        ledger.entries(), views, callers.offered, storm.delays(), lone_run_seconds, deployment.mishaps()
    )
    return Trial(evidence, storm, mended - began, recovered - mended)


async def _show_progress(callers: Callers, storm: Storm) -> None:
    while True:
        await asyncio.sleep(_PROGRESS_SECONDS)
        fewest = min(len(storm.hits(kind)) for kind in storm.kinds)
        print(
            f"  {callers.offered:,} runs offered, {callers.waiting:,} unanswered; hits of each kind: {fewest} or more",
            flush=True,
        )
