"""Loads in which one schedule has many ticks due at once."""

from datetime import UTC, datetime, timedelta

from lib.benchmark.handlers import counted_text
from lib.benchmark.scenarios.bystander.harness import Harness
from lib.benchmark.scenarios.bystander.loads.pipelines import independent

_HOUR = 3600


async def backfill(harness: Harness, ticks: int) -> None:
    """Backfill a schedule whose every tick starts a run of 2,000 stages."""
    await harness.client.schedules.put("large", independent(2000), cron="@daily", overlap="allow")
    now = datetime.now(UTC)
    async with harness.measuring():
        await harness.client.schedules.backfill("large", now - timedelta(days=ticks), now)
        await _until_started(harness, ticks)


async def catch_up(harness: Harness, ticks: int) -> None:
    """Make a schedule catch up on ticks that each start a run with 3 MB of inputs.

    The schedule's stored times are moved back, as if the server had been down.
    """
    pipeline = independent(2, input=counted_text(0, 1_500_000))
    await harness.client.schedules.put("large", pipeline, every=_HOUR, overlap="allow", catch_up="all")

    async with harness.measuring():
        missed = ticks * _HOUR
        harness.sql(f"UPDATE perdure_schedules SET anchor = anchor - {missed}, next_at = next_at - {missed}")
        # The server does not know of that UPDATE. Add a schedule that ticks in a second, which makes the server query
        # the database for all the schedules that are due.
        await harness.client.schedules.put("small", "unserved", every=1)
        await _until_started(harness, ticks)


async def _until_started(harness: Harness, runs: int) -> None:
    await harness.until(
        lambda: harness.sql("SELECT count(*) FROM perdure_runs WHERE schedule = 'large'") >= runs
    )
