"""Scenario: one workflow through each interface that people call, and with the handlers that they really write."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from lib.benchmark import handlers, load
from lib.benchmark.results import Result, Samples, figures_of, ratio_of, samples_for
from lib.benchmark.settings import Settings, rotated
from lib.benchmark.support.database import new_database
from lib.benchmark.support.deployment import deploy
from lib.benchmark.workload import IN_FLIGHT, Speed, measure
from perdure import AsyncClient, Client, embedded
from perdure.testing import Environment

_STEPS = 10
_WIDTH = 1_000
_BASELINE = "async handlers"


def run(settings: Settings) -> Result:
    width = settings.size(_WIDTH, least=2)
    on_server, blocking = partial(_on_server, settings), partial(_with_blocking_client, settings)
    ways: dict[str, Callable[[], Speed]] = {
        _BASELINE: partial(on_server, load.running(handlers.count_to, _STEPS)),
        "plain handlers": partial(on_server, _counting_with(handlers.increment_on_a_thread.name)),
        "a log line before each step": partial(on_server, _counting_with("")),
        "models of 2 KB": partial(on_server, load.running(handlers.count_in_models, _STEPS)),
        "steps of 20 ms": partial(on_server, _counting_with(handlers.increment_slowly.name)),
        "signal ping-pong": partial(on_server, _ping_pong),
        f"a gather of {width:,}": partial(on_server, partial(_gather, width), steps=width, in_flight=2),
        "Client on threads": partial(blocking, _separate),
        "embedded": partial(blocking, _embedded),
        "Environment": partial(blocking, _environment),
    }

    rounds = []
    for number in settings.rounds("interfaces"):
        samples: Samples = {}
        for name in rotated(ways, number):
            speed = ways[name]()
            samples |= samples_for(name, steps_per_second=speed.steps_per_second, latency_ms=speed.latency_ms)
        rounds.append(samples)

    return Result(
        f"workflows of {_STEPS} steps; throughput with {IN_FLIGHT} in flight, or two gathers; latency of a lone run",
        figures=figures_of(rounds),
        ratios=[ratio_of(rounds, "steps_per_second", name, _BASELINE) for name in ways if name != _BASELINE],
        notes=["Environment is on a SQLite file whose commits never wait for the disk, whatever --db says."],
    )


def _counting_with(handler: str) -> load.RunOnce:
    return load.running(handlers.count_with, (handler, _STEPS))


async def _ping_pong(client: AsyncClient) -> int:
    started = await client.start(handlers.ping_pong, (client.address, _STEPS))
    return await started.result()


async def _gather(width: int, client: AsyncClient) -> int:
    outputs = await (await client.start(handlers.gather_echoes, width)).result()
    return sum(output == number for number, output in enumerate(outputs))


def _on_server(
    settings: Settings, run_once: load.RunOnce, steps: int = _STEPS, in_flight: int = IN_FLIGHT
) -> Speed:
    with deploy(settings) as deployment:
        return load.drive(
            deployment.server.address, run_once, settings.seconds, steps=steps, in_flight=in_flight
        )


def _with_blocking_client(
    settings: Settings, connect: Callable[[Settings], AbstractContextManager[Client]]
) -> Speed:
    with connect(settings) as client, ThreadPoolExecutor(IN_FLIGHT) as threads:

        def run_once() -> Awaitable[int]:
            return asyncio.wrap_future(
                threads.submit(lambda: client.start(handlers.count_to, _STEPS).result())
            )

        return asyncio.run(measure(run_once, settings.seconds, steps=_STEPS))


@contextmanager
def _separate(settings: Settings) -> Iterator[Client]:
    with deploy(settings) as deployment, Client(deployment.server.address) as client:
        yield client


@contextmanager
def _embedded(settings: Settings) -> Iterator[Client]:
    with new_database(settings.postgres) as db, embedded(handlers.app, db) as client:
        yield client


@contextmanager
def _environment(_settings: Settings) -> Iterator[Client]:
    with Environment(handlers.app) as env:
        yield env.client
