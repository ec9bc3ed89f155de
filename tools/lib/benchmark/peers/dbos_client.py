# mypy: disable-error-code="import-not-found"
"""Puts DBOS under load and prints its speed. It runs in DBOS's environment, whose packages mypy cannot see."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from dbos import DBOS

from lib.benchmark.peers.client import main
from lib.benchmark.peers.dbos_app import chain, launched
from lib.benchmark.workload import Speed, measure


def drive(
    seconds: float, pids: list[int], db: str, polling_seconds: float | None, in_flight: int, steps: int
) -> Speed:
    """Measure DBOS. If `polling_seconds` is None, callers run the workflow directly instead of through a queue."""
    with launched(db), ThreadPoolExecutor(in_flight) as callers:
        run = chain if polling_seconds is None else _queued(polling_seconds)
        return asyncio.run(
            measure(
                lambda: asyncio.wrap_future(callers.submit(run, steps)), seconds, pids, in_flight, steps=steps
            )
        )


def _queued(polling_seconds: float) -> Callable[[int], object]:
    queue = DBOS.register_queue("bench", polling_interval_sec=polling_seconds)
    return lambda steps: queue.enqueue(chain, steps).get_result(polling_interval_sec=polling_seconds)


if __name__ == "__main__":
    main(drive)
