"""Scenario: whether a call costs more with many idle entities, many earlier calls or many waiting calls."""

import asyncio
import time

from lib.benchmark import load
from lib.benchmark.handlers import Counter
from lib.benchmark.results import Result, Samples, figures_of, ratio_of, samples_for
from lib.benchmark.scenarios.entities import calling_entities
from lib.benchmark.settings import Settings
from lib.benchmark.support import resource_usage, run_copies
from lib.benchmark.support.database import engine_of, new_database
from lib.benchmark.support.deployment import with_worker
from lib.benchmark.workload import IN_FLIGHT
from lib.processes import Server
from perdure import AsyncClient, Client
from perdure_server.core.payloads import Payload
from perdure_server.store import tables

_IDLE, _EARLIER, _WAITING = 1_000_000, 100_000, 10_000
_ORIGINAL_CALLS = 100
_ROWS_PER_COMMIT = 20_000
_TIMEOUT_SECONDS = 600
_STATE = '{"total":7}'
_RATE = "calls_per_second"
_EMPTY = "empty"


def run(settings: Settings) -> Result:
    idle, earlier = settings.size(_IDLE), settings.size(_EARLIER, least=_ORIGINAL_CALLS)
    full = f"{idle:,} idle entities, {earlier:,} earlier calls"
    few, many = (f"{count:,} waiting" for count in settings.sizes(_WAITING))

    rounds = []
    with new_database(settings.postgres) as full_db:
        _fill(full_db, idle, earlier)
        for _ in settings.rounds("entity-growth"):
            with new_database(settings.postgres) as empty_db:
                samples = _measure(settings, _EMPTY, empty_db) | _measure(settings, full, full_db)
            for name, count in zip((few, many), settings.sizes(_WAITING), strict=True):
                samples[name, _RATE] = _drain(settings, count)
            rounds.append(samples)

    return Result(
        "calls on one key, on an empty and a full database, and as a queue of waiting calls is worked off",
        figures=figures_of(rounds),
        ratios=[ratio_of(rounds, _RATE, full, _EMPTY), ratio_of(rounds, _RATE, many, few)],
        notes=[
            "The earlier calls are copies of real ones, all on the key that is called.",
            *resource_usage.notes(settings),
        ],
    )


def _measure(settings: Settings, subject: str, db: str) -> Samples:
    with Server(db) as server, with_worker(server):
        samples = resource_usage.watch(settings, {subject: server})
        speed = load.drive(server.address, calling_entities(1), settings.seconds, steps=1)
    return samples | samples_for(
        subject, calls_per_second=speed.steps_per_second, latency_ms=speed.latency_ms
    )


def _drain(settings: Settings, count: int) -> float:
    """Queue calls behind a paused one, and return how many a second are served once it is resumed."""
    with new_database(settings.postgres) as db, Server(db) as server, Client(server.address) as client:
        counter = client.entity(Counter, "0")
        first = counter.send(Counter.add, 1)
        first.pause()
        asyncio.run(_send(server.address, count))
        last = counter.send(Counter.add, 1)

        with with_worker(server):
            began = time.perf_counter()
            first.resume()
            last.result(_TIMEOUT_SECONDS)
            seconds = time.perf_counter() - began
        if (total := counter.state().total) != count + 2:
            raise RuntimeError(f"{count + 2} calls counted {total}")
    return (count + 2) / seconds


async def _send(address: str, count: int) -> None:
    async with AsyncClient(address) as client:
        counter = client.entity(Counter, "0")
        for sent in range(0, count, IN_FLIGHT):
            await asyncio.gather(*(counter.send(Counter.add, 1) for _ in range(min(IN_FLIGHT, count - sent))))


def _fill(db: str, idle: int, earlier: int) -> None:
    with Server(db) as server, with_worker(server), Client(server.address) as client:
        for _ in range(_ORIGINAL_CALLS):
            client.entity(Counter, "0").call(Counter.add, 1)
    run_copies.multiply(db, earlier // _ORIGINAL_CALLS - 1)

    engine = engine_of(db)
    for first in range(0, idle, _ROWS_PER_COMMIT):
        names = [f"idle{number:07}" for number in range(first, min(first + _ROWS_PER_COMMIT, idle))]
        entity = {"app": "default", "name": "Counter", "state_size": len(_STATE), "last_call": ""}
        state = {"position": 0, "kind": Payload.STATE.value, "json": _STATE}
        with engine.begin() as connection:
            connection.execute(
                tables.entities.insert(), [entity | {"key": each, "state_id": each} for each in names]
            )
            connection.execute(tables.payloads.insert(), [state | {"run_id": each} for each in names])

    with Server(db) as server, Client(server.address) as client:
        if (state_read := client.entity(Counter, "idle0000000").state()) != Counter(total=7):
            raise RuntimeError(f"an idle entity has the state {state_read}")
