"""Scenario: how soon a chunk reaches its reader, alone and among many, and what a chunk of a long stream costs."""

import asyncio
import statistics
import time
from collections.abc import Callable, Iterable
from urllib.request import urlopen

from lib.benchmark import handlers, load
from lib.benchmark.results import Result, Samples, figures_of, ratio_of, samples_for
from lib.benchmark.settings import Settings
from lib.benchmark.support.deployment import deploy
from lib.benchmark.workload import measure
from perdure import AsyncClient, Client, Run

_RUNS, _CHUNKS_PER_SECOND, _LONG = 200, 50, 100_000
_LATENCY, _COST = "latency_ms", "us_per_chunk"
_LONE_STEP, _LONE_READER = "a run of one step", "a lone reader"


def run(settings: Settings) -> Result:
    runs, sizes = settings.size(_RUNS, least=2), settings.sizes(_LONG)
    rounds = []
    for _ in settings.rounds("streams"):
        with deploy(settings, worker_flags=("--slots", runs)) as deployment:
            address = deployment.server.address
            samples = asyncio.run(_latencies(address, runs, settings.seconds))
            with Client(address) as client:
                for size in sizes:
                    samples |= _costs(client, size)
        rounds.append(samples)

    return Result(
        f"from `emit` to the reader, at {_CHUNKS_PER_SECOND} chunks a second for each run; the cost of long streams",
        figures=figures_of(rounds),
        ratios=[
            ratio_of(rounds, _LATENCY, _LONE_READER, _LONE_STEP),
            *(ratio_of(rounds, _COST, f"{sizes[1]:,} {way}", f"{sizes[0]:,} {way}") for way in _WAYS),
        ],
    )


async def _latencies(address: str, runs: int, seconds: float) -> Samples:
    async with AsyncClient(address) as client:
        one_step = load.running(load.chain(length=1))
        step = await measure(lambda: one_step(client), seconds, in_flight=1, steps=1)
        samples = samples_for(_LONE_STEP, latency_ms=step.latency_ms)

        for subject, readers in ((_LONE_READER, 1), (f"{runs} readers", runs)):
            count = max(round(seconds * _CHUNKS_PER_SECOND), 2)
            of_each = await asyncio.gather(*(_delays_ms(client, count) for _ in range(readers)))
            delays = [delay for each in of_each for delay in each]
            samples |= samples_for(
                subject,
                latency_ms=statistics.median(delays),
                p99_latency_ms=statistics.quantiles(delays, n=100, method="inclusive")[-1],
                last_chunk_ms=statistics.median(each[-1] for each in of_each),
            )
    return samples


async def _delays_ms(client: AsyncClient, count: int) -> list[float]:
    started = await client.start(handlers.emit_times, (count, 1 / _CHUNKS_PER_SECOND))
    delays = [(time.time() - chunk.value) * 1000 async for chunk in started.stream()]
    if len(delays) != count:
        raise RuntimeError(f"a reader got {len(delays)} of {count} chunks")
    return delays


def _events(started: Run[None]) -> Iterable[bytes]:
    with urlopen(started.url(stream="output")) as response:
        yield from (line for line in response if line.startswith(b"id:"))


# The first way follows the run while it emits, and the others read it afterwards.
_WAYS: dict[str, Callable[[Run[None]], Iterable[object]]] = {
    "chunks, live": Run.stream,
    "chunks, stored": Run.stream,
    "chunks, as server-sent events": _events,
}


def _costs(client: Client, size: int) -> Samples:
    samples: Samples = {}
    began, started = time.perf_counter(), client.start(handlers.emit_words, size)
    for way, read in _WAYS.items():
        if (count := sum(1 for _ in read(started))) != size:
            raise RuntimeError(f"a reader got {count} of {size} {way}")
        ended = time.perf_counter()
        samples |= samples_for(f"{size:,} {way}", us_per_chunk=(ended - began) / size * 1e6)
        began = ended
    return samples
