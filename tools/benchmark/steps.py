"""Scenario: throughput and latency of short runs, beside the peers."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import product

from benchmark import handlers
from benchmark.deployment import deploy
from benchmark.peers import restate
from benchmark.peers.peer import Contender, Peer, PeerUnavailable
from benchmark.results import Figure, Result
from benchmark.settings import Settings
from benchmark.workload import IN_FLIGHT, STEPS, Speed, measure
from perdure import AsyncClient, AsyncRun, Pipeline

_Start = Callable[[AsyncClient], Awaitable[AsyncRun[int]]]

PEERS: dict[str, Callable[[], Peer]] = {
    "Restate": restate.prepare,
}


def run(settings: Settings) -> Result:
    peers, notes = _prepare_peers(settings)
    ours: dict[str, Contender] = {
        "Perdure": partial(_measure_perdure, settings, partial(_start_pipeline, _pipeline())),
        "Perdure workflow": partial(_measure_perdure, settings, _start_workflow),
    }
    contenders = ours | peers

    names = list(contenders)
    speeds: dict[str, list[Speed]] = {name: [] for name in names}
    for number in settings.rounds("steps"):
        # The order rotates, so that no engine always follows the same one.
        first = number % len(names)
        for name in names[first:] + names[:first]:
            speeds[name].append(contenders[name](settings.seconds))

    rates = {
        name: Figure(name, "steps_per_second", [s.steps_per_second for s in speeds[name]]) for name in names
    }
    latencies = {name: Figure(name, "latency_ms", [s.latency_ms for s in speeds[name]]) for name in names}
    pairs = [("Perdure workflow", "Perdure"), *product(ours, peers)]
    return Result(
        f"runs of {STEPS} no-op steps; throughput with {IN_FLIGHT} in flight, median latency of a lone run",
        figures=[*rates.values(), *latencies.values()],
        ratios=[figures[one].over(figures[other]) for figures in (rates, latencies) for one, other in pairs],
        notes=notes,
    )


def _prepare_peers(settings: Settings) -> tuple[dict[str, Contender], list[str]]:
    if not settings.with_peers:
        return {}, [f"SKIPPED {name}: --no-peers was given." for name in PEERS]

    contenders: dict[str, Contender] = {}
    notes = []
    for name, prepare in PEERS.items():
        try:
            peer = prepare()
        except PeerUnavailable as reason:
            notes.append(f"SKIPPED {name}: {reason}.")
        else:
            contenders |= {f"{name} {mode}": contender for mode, contender in peer.modes.items()}
            notes.append(peer.description)
    return contenders, notes


def _pipeline() -> Pipeline:
    pipeline = Pipeline("steps")
    for number in range(STEPS):
        pipeline.stage(f"step-{number}", handlers.count)
    return pipeline


async def _start_pipeline(pipeline: Pipeline, client: AsyncClient) -> AsyncRun[int]:
    return await client.start(pipeline)


async def _start_workflow(client: AsyncClient) -> AsyncRun[int]:
    return await client.start(handlers.count_to, STEPS)


def _measure_perdure(settings: Settings, start: _Start, seconds: float) -> Speed:
    with deploy(settings) as deployment:
        return asyncio.run(_drive(deployment.server.address, start, seconds))


async def _drive(address: str, start: _Start, seconds: float) -> Speed:
    async with AsyncClient(address) as client:

        async def run_once() -> object:
            started = await start(client)
            return await started.result()

        return await measure(run_once, seconds)
