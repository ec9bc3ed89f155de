"""A process of many days, for an `Environment`: two sleeps, an approval, a daily poll and a daily schedule."""

from datetime import datetime, timedelta

from perdure import App, Context, Pipeline, Poll, RunStatus, RunView
from perdure.testing import Environment

START = datetime(2030, 1, 1)

# The days not spent polling: two one-day sleeps, and one day waiting for approval.
DAYS_WITHOUT_POLLING = 3

_DAY = timedelta(days=1)
_TIMEOUT_SECONDS = 60

app = App()


@app.handler
def count_fetches(ctx: Context) -> int:
    return ctx.attempt


@app.handler
def report() -> None:
    pass


def run(env: Environment, days: int) -> RunView:
    pipeline = (
        Pipeline("long")
        .sleep("notice", _DAY)
        .approval("review")
        .stage("track", count_fetches, poll=Poll(equals=_fetches(days), interval=_DAY, timeout=days * _DAY))
        .sleep("cool-off", _DAY)
    )

    env.client.schedules.put("daily", report, cron="30 2 * * *")
    started = env.client.start(pipeline)
    env.advance(2 * _DAY)
    started.approve("review")
    return started.wait(_TIMEOUT_SECONDS)


def check(env: Environment, ended: RunView, days: int) -> None:
    found = {
        "status": ended.status,
        "end": ended.ended_at,
        "fetches": ended.stages["track"].poll_count,
        "reports": len(env.client.runs(schedule="daily", status=RunStatus.COMPLETED)),
    }
    expected = {
        "status": RunStatus.COMPLETED,
        "end": ended.created_at + days * _DAY,
        "fetches": _fetches(days),
        "reports": days,
    }
    if found != expected:
        raise RuntimeError(f"the process gave {found}, not {expected}")


def _fetches(days: int) -> int:
    """Return how often the poll fetches: once at its start, and then once a day."""
    return 1 + days - DAYS_WITHOUT_POLLING
