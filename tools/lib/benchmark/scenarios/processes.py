"""Scenario: what `process=True` adds to a call, and what it gains for calls that compute."""

import statistics
import time

from lib.benchmark import process_handlers as handlers
from lib.benchmark.results import Result, Samples, figures_of, ratio_of
from lib.benchmark.settings import Settings
from lib.benchmark.support.database import new_database
from lib.environment import ROOT
from lib.processes import Server, Worker
from perdure import Client, Handler

_COUNT = 20_000_000
_TIMEOUT_SECONDS = 600
_ECHOES = {"thread": handlers.echo_on_a_thread, "process": handlers.echo_in_a_process}
_COMPUTATIONS = {"thread": handlers.compute_on_a_thread, "process": handlers.compute_in_a_process}


def run(settings: Settings) -> Result:
    count, rounds = settings.size(_COUNT), []
    for _ in settings.rounds("processes"):
        with (
            new_database(settings.postgres) as db,
            Server(db) as server,
            Worker(f"{handlers.__name__}:app", server.address, cwd=ROOT / "tools"),
            Client(server.address) as client,
        ):
            rounds.append(_latencies(client, settings.seconds) | _computations(client, count))

    return Result(
        f"lone runs of a handler that does nothing, and one or two runs of a handler that counts to {count:,}",
        figures=figures_of(rounds),
        ratios=[
            ratio_of(rounds, "latency_ms", "process", "thread"),
            *(
                ratio_of(rounds, "seconds", f"{kind}, 2 at once", f"{kind}, 1 at once")
                for kind in _COMPUTATIONS
            ),
        ],
    )


def _latencies(client: Client, seconds: float) -> Samples:
    """The two kinds take turns, so that a drift in the machine's speed affects both."""
    times: dict[str, list[float]] = {kind: [] for kind in _ECHOES}
    end = time.perf_counter() + seconds
    while not times["thread"] or time.perf_counter() < end:
        for kind, handler in _ECHOES.items():
            times[kind].append(_timed(client, handler, 1, at_once=1))
    return {(kind, "latency_ms"): statistics.median(each) * 1000 for kind, each in times.items()}


def _computations(client: Client, count: int) -> Samples:
    # This starts the second child.
    _timed(client, handlers.compute_in_a_process, count, at_once=2)
    return {
        (f"{kind}, {at_once} at once", "seconds"): _timed(client, handler, count, at_once)
        for kind, handler in _COMPUTATIONS.items()
        for at_once in (1, 2)
    }


def _timed(client: Client, handler: Handler[int, int], number: int, at_once: int) -> float:
    start = time.perf_counter()
    runs = [client.start(handler, number) for _ in range(at_once)]
    results = [each.result(_TIMEOUT_SECONDS) for each in runs]
    elapsed = time.perf_counter() - start

    if results != [number] * at_once:
        raise RuntimeError(f"{handler.name} returned {results} for {number}")
    return elapsed
