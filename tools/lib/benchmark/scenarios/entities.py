"""Scenario: calls of entities and of workflows, over many keys and on one, beside Restate's virtual objects."""

from collections.abc import Callable
from functools import partial
from itertools import cycle

from lib.benchmark import load
from lib.benchmark.handlers import Counter, answering
from lib.benchmark.peers import restate
from lib.benchmark.peers.peer import Contender, Measurement, PeerUnavailable
from lib.benchmark.results import Result, Samples, figures_of, ratio_of, samples_for
from lib.benchmark.settings import Settings, rotated
from lib.benchmark.support.deployment import deploy, engine_pids
from lib.benchmark.workload import IN_FLIGHT
from lib.processes import Server
from perdure import AsyncClient, AsyncRun, Client
from perdure_server.wording import counted

_KEYS = 1_000
_RATE = "calls_per_second"
_ENTITY, _OBJECT = "Perdure entity", "Restate virtual object"


def calling_entities(keys: int) -> load.RunOnce:
    key = cycle(map(str, range(keys)))
    return lambda client: client.entity(Counter, next(key)).call(Counter.add, 1)


def run(settings: Settings) -> Result:
    contenders: dict[str, Contender] = {
        _ENTITY: partial(_measure, settings, lambda _, keys: calling_entities(keys)),
        "Perdure run.call": partial(_measure, settings, _calling_workflows),
    }
    try:
        if not settings.with_peers:
            raise PeerUnavailable("--no-peers was given")
        peer = restate.prepare(with_objects=True)
        contenders[_OBJECT], note = peer.modes["virtual object"], peer.description
    except PeerUnavailable as reason:
        note = f"SKIPPED Restate: {reason}."

    sizes = (settings.size(_KEYS, least=2), 1)
    rounds = [_round(contenders, number, sizes, settings.seconds) for number in settings.rounds("entities")]
    return Result(
        f"each call adds to a counter; throughput and CPU with {IN_FLIGHT} in flight, latency of a lone call",
        figures=figures_of(rounds),
        ratios=[
            ratio_of(rounds, metric, _subject(_ENTITY, keys), _subject(_OBJECT, keys))
            for metric in (_RATE, "latency_ms")
            for keys in sizes
            if _OBJECT in contenders
        ],
        notes=["CPU is summed over the client, the server and the worker.", note],
    )


def _subject(contender: str, keys: int) -> str:
    return f"{contender}, {counted(keys, 'key')}"


def _round(contenders: dict[str, Contender], number: int, sizes: tuple[int, ...], seconds: float) -> Samples:
    samples: Samples = {}
    for keys in sizes:
        for name in rotated(contenders, number):
            speed = contenders[name](seconds, keys).speed
            samples |= samples_for(
                _subject(name, keys),
                calls_per_second=speed.steps_per_second,
                latency_ms=speed.latency_ms,
                cpu_ms_per_call=speed.cpu_ms_per_step,
            )
    return samples


def _measure(
    settings: Settings, calling: Callable[[Server, int], load.RunOnce], seconds: float, keys: int
) -> Measurement:
    with deploy(settings) as deployment:
        server = deployment.server
        pids = engine_pids(settings, server, deployment.worker)
        return Measurement(load.drive(server.address, calling(server, keys), seconds, pids, steps=1), None)


def _calling_workflows(server: Server, keys: int) -> load.RunOnce:
    with Client(server.address) as client:
        ids = cycle([client.start(answering, key=str(key)).id for key in range(keys)])

    async def call_once(client: AsyncClient) -> object:
        return await AsyncRun(client, next(ids)).call("add", 1)

    return call_once
