"""Scenario: the time of one workflow that awaits many steps at once."""

import time

from lib.benchmark import handlers
from lib.benchmark.results import Figure, Result
from lib.benchmark.settings import Settings
from lib.benchmark.support.deployment import deploy
from perdure import Client

_WIDTH = 10_000
_WARM_UP_WIDTH = 10
_TIMEOUT_SECONDS = 600


def run(settings: Settings) -> Result:
    width = settings.size(_WIDTH)

    samples = []
    for _ in settings.rounds("gather"):
        with deploy(settings) as deployment, Client(deployment.server.address) as client:
            _timed_run(client, _WARM_UP_WIDTH)
            samples.append(_timed_run(client, width))

    return Result(
        "a workflow awaits one asyncio.gather of no-op steps, from its start to its result",
        figures=[Figure(f"{width:,} steps", "seconds", samples)],
    )


def _timed_run(client: Client, width: int) -> float:
    start = time.perf_counter()
    outputs = client.start(handlers.gather_echoes, width).result(timeout=_TIMEOUT_SECONDS)
    elapsed = time.perf_counter() - start

    if outputs != list(range(width)):
        raise RuntimeError(f"a gather of {width} steps did not give their outputs in order: {outputs!r:.200}")
    return elapsed
