"""Runs one experiment.

It applies load while faults are injected, waits for recovery, times a few runs on the idle system, and then gathers
the evidence for the checks.
"""

import asyncio
import time
from contextlib import suppress
from typing import NamedTuple

from lib.chaos.bank.records import read_bank
from lib.chaos.callers import Callers
from lib.chaos.deployment import Deployment, addresses
from lib.chaos.evidence import Evidence, read_runs
from lib.chaos.injector import FaultInjector
from lib.chaos.ledger import Reader, Writer
from lib.chaos.lost_entries import separate_lost_entries
from lib.chaos.wake_ups import time_lone_runs
from lib.chaos.workload import POLICY
from perdure import AsyncClient, RunStatus

# The client's timeout. It is long enough for the SDK's own retries to outlast every fault, so the callers need no
# retry loop.
_CALL_SECONDS = 300
_RECOVERY_SECONDS = 90
_READING_SECONDS = 300
_PROGRESS_SECONDS = 30


class Experiment(NamedTuple):
    evidence: Evidence
    injector: FaultInjector
    fault_seconds: float
    recovery_seconds: float


async def run(deployment: Deployment, runs: int, least_hits: int, seed: int) -> Experiment:
    ledger = Reader(deployment.ledger)

    async with AsyncClient(addresses(deployment.callers_links), timeout=_CALL_SECONDS) as client:
        await client.policies.put(POLICY)
        callers = Callers(client, Writer(deployment.ledger), seed)
        injector = FaultInjector(
            deployment, ledger, seed, least_hits, share_done=lambda: callers.answered / runs
        )
        progress = asyncio.create_task(_show_progress(callers, injector))
        resending = asyncio.create_task(callers.resend_lost_signals(deployment.losses))

        began = time.monotonic()
        async with injector:
            await callers.offer(
                runs, injector.seconds_left, began + 3 * injector.seconds_left() + 60 + runs / 20
            )
        faults_ended = time.monotonic()
        await callers.finish(_RECOVERY_SECONDS)
        await _until_no_run_is_open(client, deadline=faults_ended + _RECOVERY_SECONDS)
        recovered = time.monotonic()
        progress.cancel()
        resending.cancel()
        with suppress(asyncio.CancelledError):
            await resending

        lone_run_seconds = await time_lone_runs(deployment, first_number=callers.offered)
        views = await asyncio.wait_for(read_runs(client), _READING_SECONDS)
        bank = await read_bank(client, callers.tellers.orders, views)

    evidence = Evidence(
        ledger.entries(),
        views,
        callers.offered,
        injector.delays(),
        lone_run_seconds,
        deployment.crashes(),
        deployment.losses,
        bank=bank,
    )
    return Experiment(
        separate_lost_entries(evidence), injector, faults_ended - began, recovered - faults_ended
    )


async def _until_no_run_is_open(client: AsyncClient, deadline: float) -> None:
    """Wait until every run has ended.

    If the database lost the end of a run, the run is open again although its caller has had the result and no
    longer waits.
    """
    open_statuses = [status for status in RunStatus if not status.is_terminal]
    while time.monotonic() < deadline and await client.runs(status=open_statuses, limit=1):
        await asyncio.sleep(0.2)


async def _show_progress(callers: Callers, injector: FaultInjector) -> None:
    while True:
        await asyncio.sleep(_PROGRESS_SECONDS)
        fewest = min(len(injector.hits(kind)) for kind in injector.kinds)
        print(
            f"  {callers.offered:,} runs offered, {callers.waiting:,} unanswered; hits of each kind: {fewest} or more",
            flush=True,
        )
