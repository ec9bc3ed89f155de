"""Loads in which one schedule has many ticks due at once."""

from datetime import UTC, datetime, timedelta

from lib.benchmark.handlers import counted_text
from lib.benchmark.scenarios.bystander.harness import Rig
from lib.benchmark.scenarios.bystander.loads.pipelines import independent

_HOUR = 3600


async def backfill(rig: Rig, ticks: int) -> None:
    """Each tick starts 2,000 stages."""
    await rig.client.schedules.put("large", independent(2000), cron="@daily", overlap="allow")
    now = datetime.now(UTC)
    async with rig.measuring():
        await rig.client.schedules.backfill("large", now - timedelta(days=ticks), now)
        await _until_started(rig, ticks)


async def catch_up(rig: Rig, ticks: int) -> None:
    """Each tick starts 3 MB of inputs. Moving the schedule's times back stands in for the server's downtime."""
    pipeline = independent(2, input=counted_text(0, 1_500_000))
    await rig.client.schedules.put("large", pipeline, every=_HOUR, overlap="allow", catch_up="all")

    async with rig.measuring():
        missed = ticks * _HOUR
        rig.sql(f"UPDATE perdure_schedules SET anchor = anchor - {missed}, next_at = next_at - {missed}")
        # A tick of another schedule makes the server look for all that are due.
        await rig.client.schedules.put("small", "unserved", every=1)
        await _until_started(rig, ticks)


async def _until_started(rig: Rig, runs: int) -> None:
    await rig.until(lambda: rig.sql("SELECT count(*) FROM perdure_runs WHERE schedule = 'large'") >= runs)
