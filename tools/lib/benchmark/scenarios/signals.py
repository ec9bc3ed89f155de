"""Scenario: how soon a stage begins after a signal, and how soon after the handler before it."""

import asyncio
import statistics
import time
from typing import NamedTuple

from lib.benchmark import handlers
from lib.benchmark.results import Figure, Result
from lib.benchmark.settings import Settings
from lib.benchmark.support.deployment import deploy
from perdure import AsyncClient, Pipeline, RunStatus, SignalResult

_WARM_UP_SECONDS = 0.5
_TIMEOUT_SECONDS = 60

_PIPELINE = (
    Pipeline("signal").wait_for_signal("go").stage("first", handlers.clock).stage("second", handlers.clock)
)


class _Delays(NamedTuple):
    after_signal_ms: float
    after_handler_ms: float


def run(settings: Settings) -> Result:
    rounds = []
    for _ in settings.rounds("signal"):
        with deploy(settings) as deployment:
            rounds.append(asyncio.run(_measure(deployment.server.address, settings.seconds)))

    after_signal = Figure("after a signal", "latency_ms", [each.after_signal_ms for each in rounds])
    after_handler = Figure("after a handler", "latency_ms", [each.after_handler_ms for each in rounds])
    return Result(
        "in lone runs, the median time from sending a signal, or from a handler's return, to the next handler",
        figures=[after_signal, after_handler],
        ratios=[after_signal.over(after_handler)],
    )


async def _measure(address: str, seconds: float) -> _Delays:
    async with AsyncClient(address) as client:
        await _median_delays(client, _WARM_UP_SECONDS)
        return await _median_delays(client, seconds)


async def _median_delays(client: AsyncClient, seconds: float) -> _Delays:
    end = time.perf_counter() + seconds
    samples = [await _timed_run(client)]
    while time.perf_counter() < end:
        samples.append(await _timed_run(client))

    return _Delays(
        statistics.median(each.after_signal_ms for each in samples),
        statistics.median(each.after_handler_ms for each in samples),
    )


async def _timed_run(client: AsyncClient) -> _Delays:
    started = await client.start(_PIPELINE)

    # Begin waiting for the run's end before sending the signal, so that the server's work on that call is in neither
    # measured delay. The round trip of `view` gives the call time to reach the server.
    ending = asyncio.ensure_future(started.wait(_TIMEOUT_SECONDS))
    await started.view()

    sent_at = time.time()
    answer = await started.signal("go")
    view = await ending
    if answer is not SignalResult.DELIVERED or view.status is not RunStatus.COMPLETED:
        raise RuntimeError(f"the signal was {answer}, and its run ended {view.status}")

    first_at, second_at = view.stages["first"].output, view.stages["second"].output
    if not sent_at < first_at < second_at:
        raise RuntimeError(f"a signal sent at {sent_at} ran its stages at {first_at} and {second_at}")
    return _Delays((first_at - sent_at) * 1000, (second_at - first_at) * 1000)
