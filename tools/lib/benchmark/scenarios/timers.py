"""Scenario: how fast stages are served when their timers all fall due at once, and when they are simply ready."""

import time
from typing import Any, NamedTuple

from lib.benchmark import handlers
from lib.benchmark.results import Figure, Result
from lib.benchmark.settings import Settings
from lib.benchmark.support.deployment import deploy
from perdure import Client, Pipeline, Run

_RUNS = 10_000

# A sleep is given as a duration, so the duration until the common due time is computed again for each batch.
_BATCH = 100

# The common due time must come after the last start. It is set this many times as far ahead as it took to start the
# same number of runs without timers, plus a margin.
_LEAD_FACTOR = 4
_LEAD_MARGIN_SECONDS = 1

_TIMEOUT_SECONDS = 600

# The tolerance when comparing times, since views round them to the microsecond.
_ROUNDING_SECONDS = 1e-5


class _Ready(NamedTuple):
    stages_per_second: float
    seconds_to_start: float


class _Timed(NamedTuple):
    stages_per_second: float
    spread_ms: float


def run(settings: Settings) -> Result:
    count = settings.size(_RUNS, least=10)

    ready_rounds, timed_rounds = [], []
    for _ in settings.rounds("timers"):
        ready_rounds.append(_serve_ready(settings, count))
        lead_seconds = ready_rounds[-1].seconds_to_start * _LEAD_FACTOR + _LEAD_MARGIN_SECONDS
        timed_rounds.append(_serve_timed(settings, count, lead_seconds))

    timed = Figure("after timers", "stages_per_second", [each.stages_per_second for each in timed_rounds])
    ready = Figure("ready", "stages_per_second", [each.stages_per_second for each in ready_rounds])
    spread = Figure("due times", "spread_ms", [each.spread_ms for each in timed_rounds])
    return Result(
        f"{count:,} runs of a no-op stage, behind sleeps that end at one instant, or ready for a worker",
        figures=[timed, ready, spread],
        ratios=[timed.over(ready)],
        notes=[
            "The rates count from the first due time, or from the first handler, to the end of the last run."
        ],
    )


def _serve_ready(settings: Settings, count: int) -> _Ready:
    pipeline = Pipeline("ready").stage("serve", handlers.clock)

    with deploy(settings) as deployment, Client(deployment.server.address) as client:
        # While the worker is stopped the stages pile up, so starting the runs is not part of the measured rate.
        deployment.worker.stop()

        began = time.perf_counter()
        runs = [each for size in _batch_sizes(count) for each in client.start_many([pipeline] * size)]
        seconds_to_start = time.perf_counter() - began

        deployment.worker.start()
        first_served_at = min(_served_at(runs).values())
        return _Ready(len(runs) / (_last_end(client) - first_served_at), seconds_to_start)


def _serve_timed(settings: Settings, count: int, lead_seconds: float) -> _Timed:
    with deploy(settings) as deployment, Client(deployment.server.address) as client:
        sleeps = _start_sleeping(client, count, until=time.time() + lead_seconds)
        served_at = _served_at(list(sleeps))

        created_at = {summary.id: summary.created_at.timestamp() for summary in client.runs()}
        due_at = {each.id: created_at[each.id] + seconds for each, seconds in sleeps.items()}
        if early := [id for id in due_at if served_at[id] < due_at[id] - _ROUNDING_SECONDS]:
            raise RuntimeError(f"{len(early)} stages began before their timers were due")

        instant = min(due_at.values())
        return _Timed(len(sleeps) / (_last_end(client) - instant), (max(due_at.values()) - instant) * 1000)


def _start_sleeping(client: Client, count: int, until: float) -> dict[Run[Any], float]:
    """Start runs whose sleeps all end at `until`. Return each run with the length of its sleep."""
    sleeps: dict[Run[Any], float] = {}
    for size in _batch_sizes(count):
        seconds = max(until - time.time(), 0)
        pipeline = Pipeline("timed").sleep("wait", seconds).stage("serve", handlers.clock)
        sleeps |= dict.fromkeys(client.start_many([pipeline] * size), seconds)

        if time.time() >= until:
            raise RuntimeError("the timers fell due before all were set: the machine's speed is too uneven")
    return sleeps


def _batch_sizes(count: int) -> list[int]:
    return [min(_BATCH, count - done) for done in range(0, count, _BATCH)]


def _served_at(runs: list[Run[Any]]) -> dict[str, float]:
    """Return the time at which each run's handler ran, by run id. Raise if a run did not complete."""
    # Reading every result would load the server while it is timed, so first wait for one run of each batch.
    for each in runs[::-_BATCH]:
        each.result(_TIMEOUT_SECONDS)

    return {each.id: each.result(_TIMEOUT_SECONDS) for each in runs}


def _last_end(client: Client) -> float:
    return max(summary.ended_at.timestamp() for summary in client.runs() if summary.ended_at)
