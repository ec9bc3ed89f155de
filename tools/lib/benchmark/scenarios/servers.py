"""Scenario: several servers on one PostgreSQL, and a PostgreSQL that is further away."""

import asyncio
import itertools
from contextlib import AsyncExitStack, ExitStack

from lib.benchmark import handlers, load
from lib.benchmark.results import Result, Samples, figures_of, ratio_of, samples_for
from lib.benchmark.settings import Settings
from lib.benchmark.support.cpu import cpu_seconds_of
from lib.benchmark.support.database import new_database
from lib.benchmark.support.deployment import with_worker
from lib.benchmark.workload import IN_FLIGHT, Speed, measure
from lib.postgres import Postgres, throwaway_postgres
from lib.processes import Server
from lib.proxy import Proxy
from perdure import AsyncClient

_STEPS = 10
_ONE, _FAR = "1 server", "1 server, 2 ms away"
_LAYOUTS = {_ONE: 1, "2 servers": 2, "4 servers": 4, _FAR: 1}
_FAR_SECONDS = 0.002


def run(settings: Settings) -> Result:
    with ExitStack() as stack:
        postgres = settings.postgres or stack.enter_context(throwaway_postgres())
        rounds = [
            {
                label: sample
                for name in _LAYOUTS
                for label, sample in _measure(settings, postgres, name).items()
            }
            for _ in settings.rounds("servers")
        ]

    return Result(
        f"workflows of {_STEPS} steps on PostgreSQL; each server has a worker, and {IN_FLIGHT} runs in flight",
        figures=figures_of(rounds),
        ratios=[ratio_of(rounds, "cpu_ms_per_step", name, _ONE) for name in _LAYOUTS if name != _ONE],
        notes=["CPU is summed over the client, the servers, the workers and PostgreSQL."],
    )


def _measure(settings: Settings, postgres: Postgres, name: str) -> Samples:
    with new_database(postgres) as db, ExitStack() as stack:
        if name == _FAR:
            proxy = stack.enter_context(Proxy(postgres.address))
            proxy.latency_seconds, db = _FAR_SECONDS, db.replace(postgres.address, proxy.address)
        servers = [stack.enter_context(Server(db)) for _ in range(_LAYOUTS[name])]
        workers = [stack.enter_context(with_worker(server)).worker for server in servers]

        pids = [each.pid for each in (*servers, *workers, postgres)]
        speed, postgres_ms = asyncio.run(_drive(servers, settings.seconds, pids, postgres))
    return samples_for(
        name,
        steps_per_second=speed.steps_per_second,
        latency_ms=speed.latency_ms,
        cpu_ms_per_step=speed.cpu_ms_per_step,
        postgresql_cpu_ms_per_step=postgres_ms,
    )


async def _drive(
    servers: list[Server], seconds: float, pids: list[int], postgres: Postgres
) -> tuple[Speed, float]:
    """Start runs on each server in turn. Also return PostgreSQL's milliseconds of CPU for a step under that load."""
    run_once = load.running(handlers.count_to, _STEPS)
    async with AsyncExitStack() as stack:
        clients = itertools.cycle(
            [await stack.enter_async_context(AsyncClient(each.address)) for each in servers]
        )
        marks: list[float] = []
        speed = await measure(
            lambda: run_once(next(clients)),
            seconds,
            pids,
            IN_FLIGHT * len(servers),
            steps=_STEPS,
            around_load=lambda: marks.append(cpu_seconds_of([postgres.pid])),
        )
    return speed, (marks[1] - marks[0]) / speed.loaded_steps * 1000
