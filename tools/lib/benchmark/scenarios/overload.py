"""Scenario: what a server does when it is offered more starts than it can take."""

import asyncio
from collections import Counter
from typing import Any

from lib.benchmark import handlers
from lib.benchmark.results import Result, Samples, figures_of, samples_for
from lib.benchmark.settings import Settings
from lib.benchmark.support import resource_usage, start_load
from lib.benchmark.support.deployment import deploy
from lib.benchmark.support.start_load import Tally
from lib.processes import wait_until
from perdure import AsyncClient, AttemptOutcome, Client, Run, StageStatus

_LOAD_FACTORS = (0.3, 3)
_LEASE_SECONDS = 3
# How many never-ending handlers run during the load, to show whether an overloaded server still renews leases.
_HOLDERS = 5

# The load lasts this many times --seconds, which by default makes it span several lease periods.
_OFFER_FACTOR = 2.5

_REFUSED = "RESOURCE_EXHAUSTED"
_CHECKS_AT_ONCE = 200
_TIMEOUT_SECONDS = 600


def run(settings: Settings) -> Result:
    seconds = settings.seconds * _OFFER_FACTOR

    rounds = []
    errors: Counter[str] = Counter()
    for _ in settings.rounds("overload"):
        capacity = _find_capacity(settings)
        samples = samples_for("capacity", accepted_per_second=capacity)

        for factor in _LOAD_FACTORS:
            measured, tally = _offer(settings, f"{factor:g} x capacity", seconds, factor * capacity)
            samples |= measured
            errors += tally.errors
        rounds.append(samples)

    others = ", ".join(f"{status} {count:,}" for status, count in errors.items() if status != _REFUSED)
    return Result(
        f"runs of one no-op stage are offered for {seconds:g} s in batches of {start_load.BATCH}, with no retries, "
        f"while {_HOLDERS} handlers hold leases of {_LEASE_SECONDS} s",
        figures=figures_of(rounds),
        notes=[
            f"Refused means {_REFUSED}. Other statuses, over all rounds: {others or 'none'}.",
            "Accepted and refused rates count until the last answer. "
            f"Starts are withheld while {start_load.MOST_OUTSTANDING:,} calls are unanswered.",
            *resource_usage.notes(settings),
        ],
    )


def _find_capacity(settings: Settings) -> float:
    with deploy(settings, "--lease-seconds", _LEASE_SECONDS) as deployment:
        tally = asyncio.run(start_load.steadily(deployment.server.address, settings.seconds))
        if not tally.accepted:
            raise RuntimeError(f"the server accepted no start: {tally.errors}")

        asyncio.run(_check_results(deployment.server.address, tally.accepted))
        return len(tally.accepted) / tally.seconds


def _offer(settings: Settings, subject: str, seconds: float, rate: float) -> tuple[Samples, Tally]:
    with (
        deploy(settings, "--lease-seconds", _LEASE_SECONDS) as deployment,
        Client(deployment.server.address) as client,
    ):
        holders = [client.start(handlers.hold_lease) for _ in range(_HOLDERS)]
        wait_until(lambda: all(map(_is_running, holders)), "the long handlers to begin")

        tally = asyncio.run(start_load.at_rate(client.address, seconds, rate))

        # Read the peak before checking the results, so that the memory which the checks take is not counted.
        peak_mib = resource_usage.peak_mib(deployment.server)
        asyncio.run(_check_results(client.address, tally.accepted))
        leases_lost = sum(map(_leases_lost, holders))

    samples = samples_for(
        subject,
        offered_per_second=tally.offered / seconds,
        accepted_per_second=len(tally.accepted) / tally.seconds,
        refused_per_second=tally.errors[_REFUSED] / tally.seconds,
        other_statuses=tally.errors.total() - tally.errors[_REFUSED],
        withheld=tally.withheld,
        slowest_answer_ms=tally.slowest_seconds * 1000,
        server_peak_mib=peak_mib,
        leases_lost=leases_lost,
    )
    return samples, tally


def _is_running(holder: Run[Any]) -> bool:
    [stage] = holder.view().stages.values()
    return stage.status is StageStatus.RUNNING


def _leases_lost(holder: Run[Any]) -> int:
    [stage] = holder.view().stages.values()
    outcomes = [attempt.outcome for attempt in stage.attempts]

    if not set(outcomes) <= {None, AttemptOutcome.LEASE_LOST}:
        raise RuntimeError(f"a handler that never returns had attempts that ended {outcomes}")
    return outcomes.count(AttemptOutcome.LEASE_LOST)


async def _check_results(address: str, run_ids: list[str]) -> None:
    unchecked = iter(run_ids)

    async def check(client: AsyncClient) -> None:
        for run_id in unchecked:
            accepted = await client.get_run(run_id)
            if (result := await accepted.result(_TIMEOUT_SECONDS)) != 1:
                raise RuntimeError(f"an accepted run of one step counted {result!r}")

    async with AsyncClient(address) as client:
        await asyncio.gather(*(check(client) for _ in range(_CHECKS_AT_ONCE)))
