"""Scenario: how the time of one wide run grows with its width."""

import time

from benchmark import handlers
from benchmark.deployment import deploy
from benchmark.results import Figure, Result
from benchmark.settings import Settings
from perdure import Client, Pipeline

_WIDTH = 20_000
_WARM_UP_WIDTH = 10
_TIMEOUT_SECONDS = 600


def run(settings: Settings) -> Result:
    times: dict[int, list[float]] = {width: [] for width in settings.sizes(_WIDTH)}

    for _ in settings.rounds("fanout"):
        for width, samples in times.items():
            with deploy(settings) as deployment, Client(deployment.server.address) as client:
                _timed_run(client, _WARM_UP_WIDTH)
                samples.append(_timed_run(client, width))

    narrow, wide = (Figure(f"{width:,} stages", "seconds", samples) for width, samples in times.items())
    smaller, larger = settings.sizes(_WIDTH)
    return Result(
        "one stage appends many independent ones, and a last stage sums their outputs",
        figures=[narrow, wide],
        ratios=[wide.over(narrow)],
        notes=[f"Linear growth would give a ratio of {larger / smaller:.3g}."],
    )


def _timed_run(client: Client, width: int) -> float:
    pipeline = Pipeline("fanout").stage("split", handlers.split, width).stage("total", handlers.total)

    start = time.perf_counter()
    total = client.start(pipeline).result(timeout=_TIMEOUT_SECONDS)
    elapsed = time.perf_counter() - start

    if total != (expected := width * (width + 1) // 2):
        raise RuntimeError(f"{width} stages summed to {total!r}, not {expected}")
    return elapsed
