"""The course of a trial: load under faults, time to recover, a calm, and the gathering of evidence."""

import asyncio
import time
from contextlib import suppress
from typing import NamedTuple

from lib.chaos.callers import Callers
from lib.chaos.deployment import Deployment, addresses
from lib.chaos.evidence import Evidence, read_runs
from lib.chaos.injector import Storm
from lib.chaos.ledger import Reader, Writer
from lib.chaos.lost_entries import set_losses_apart
from lib.chaos.wake_ups import time_lone_runs
from lib.chaos.workload import POLICY
from perdure import AsyncClient, RunStatus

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
        making_up = asyncio.create_task(callers.make_up_for(deployment.losses))

        began = time.monotonic()
        async with storm:
            await callers.offer(runs, storm.seconds_left, began + 3 * storm.seconds_left() + 60 + runs / 20)
        mended = time.monotonic()
        await callers.finish(_RECOVERY_SECONDS)
        await _until_no_run_is_open(client, deadline=mended + _RECOVERY_SECONDS)
        recovered = time.monotonic()
        progress.cancel()
        making_up.cancel()
        with suppress(asyncio.CancelledError):
            await making_up

        lone_run_seconds = await time_lone_runs(deployment, first_number=callers.offered)
        views = await asyncio.wait_for(read_runs(client), _READING_SECONDS)

    evidence = Evidence(
        ledger.entries(),
        views,
        callers.offered,
        storm.delays(),
        lone_run_seconds,
        deployment.mishaps(),
        deployment.losses,
    )
    return Trial(set_losses_apart(evidence), storm, mended - began, recovered - mended)


async def _until_no_run_is_open(client: AsyncClient, deadline: float) -> None:
    """A run that was answered is open again if its end was lost, and then no caller waits for it."""
    open_statuses = [status for status in RunStatus if not status.is_terminal]
    while time.monotonic() < deadline and await client.runs(status=open_statuses, limit=1):
        await asyncio.sleep(0.2)


async def _show_progress(callers: Callers, storm: Storm) -> None:
    while True:
        await asyncio.sleep(_PROGRESS_SECONDS)
        fewest = min(len(storm.hits(kind)) for kind in storm.kinds)
        print(
            f"  {callers.offered:,} runs offered, {callers.waiting:,} unanswered; hits of each kind: {fewest} or more",
            flush=True,
        )
