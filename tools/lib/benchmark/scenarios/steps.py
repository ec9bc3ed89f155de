"""Scenario: throughput, latency and cost of runs of a few and of many steps, beside the peers."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import product

from lib.benchmark import handlers, load
from lib.benchmark.peers import dbos, restate, temporal
from lib.benchmark.peers.peer import Contender, Measurement, Peer, PeerUnavailable
from lib.benchmark.results import Figure, Result, Samples, figures_of
from lib.benchmark.settings import Settings, rotated
from lib.benchmark.support.database import stored_bytes
from lib.benchmark.support.deployment import deploy, engine_pids
from lib.benchmark.workload import IN_FLIGHT, MANY_STEPS, STEPS
from lib.postgres import postgres_programs, throwaway_postgres

RATE = "steps_per_second"
LATENCY = "latency_ms"

_METRICS = (RATE, LATENCY, "p99_latency_ms", "cpu_ms_per_step", "bytes_per_step")

# The ratios to report. Each entry is a metric, the Perdure contender to use as the numerator, and another engine's
# contenders, of which the one with the highest median is the denominator.
_RATIOS = [
    (RATE, "Perdure workflow, SQLite", ["Restate inline"]),
    (RATE, "Perdure workflow, SQLite", ["Restate inline on Node"]),
    (RATE, "Perdure workflow, SQLite", ["Temporal activities", "Temporal local activities"]),
    (RATE, "Perdure pipeline, SQLite", ["Restate inline"]),
    (LATENCY, "Perdure workflow, SQLite", ["Restate inline"]),
    (LATENCY, "Perdure pipeline, SQLite", ["Restate inline"]),
    (RATE, "Perdure workflow, PostgreSQL", ["DBOS in-process", "DBOS queued"]),
    (RATE, "Perdure pipeline, PostgreSQL", ["DBOS in-process", "DBOS queued"]),
]
# These are measured only with the shorter runs, since a round of the longer ones would take them half a minute.
_SLOW = ("Temporal activities", "Temporal local activities")


def subject_of(contender: str, steps: int) -> str:
    return f"{contender}, {steps} steps"


def run(settings: Settings) -> Result:
    with ExitStack() as stack:
        postgres = settings.postgres
        if settings.db is None and postgres_programs():
            postgres = stack.enter_context(throwaway_postgres())

        contenders, notes = _contenders(replace(settings, postgres=postgres))
        rounds = [_round(contenders, number, settings.seconds) for number in settings.rounds("steps")]

    figures = figures_of([_samples(each) for each in rounds])
    fewest = min(measurement.speed.lone_runs for each in rounds for measurement in each.values())
    return Result(
        f"runs of {STEPS} and of {MANY_STEPS} no-op steps; "
        f"throughput and CPU with {IN_FLIGHT} in flight, latency of a lone run",
        figures=sorted(figures, key=lambda figure: _METRICS.index(figure.metric)),
        ratios=_ratios(figures),
        notes=[
            "CPU is summed over the client, the server, the worker and PostgreSQL. "
            "Bytes are the database's growth, without its log.",
            f"The fewest lone runs in a round were {fewest:,}. With under 100, the p99 is the slowest.",
            *notes,
        ],
    )


def _contenders(settings: Settings) -> tuple[dict[str, Contender], list[str]]:
    """Return a measuring function for each engine and way of using it, by name, and notes for the report.

    Restate and Temporal are compared with Perdure on SQLite, and DBOS with Perdure on PostgreSQL.
    """
    contenders: dict[str, Contender] = {}
    peers: dict[str, Callable[[], Peer]] = {}
    notes = []

    if settings.db != "postgresql":
        contenders |= _perdure("SQLite", replace(settings, postgres=None))
        peers |= {"Restate": restate.prepare, "Temporal": temporal.prepare}
    if settings.postgres:
        contenders |= _perdure("PostgreSQL", settings)
        peers |= {"DBOS": partial(dbos.prepare, settings.postgres)}
    elif settings.db is None:
        notes.append("SKIPPED Perdure on PostgreSQL, and DBOS: PostgreSQL's initdb was not found.")

    for name, prepare in peers.items():
        try:
            if not settings.with_peers:
                raise PeerUnavailable("--no-peers was given")
            peer = prepare()
        except PeerUnavailable as reason:
            notes.append(f"SKIPPED {name}: {reason}.")
        else:
            contenders |= {f"{name} {mode}": contender for mode, contender in peer.modes.items()}
            notes.append(peer.description)
    return contenders, notes


def _perdure(db: str, settings: Settings) -> dict[str, Contender]:
    return {
        f"Perdure pipeline, {db}": partial(
            _measure_perdure, settings, lambda steps: load.running(load.chain(length=steps))
        ),
        f"Perdure workflow, {db}": partial(
            _measure_perdure, settings, partial(load.running, handlers.count_to)
        ),
    }


def _measure_perdure(
    settings: Settings, run_of: Callable[[int], load.RunOnce], seconds: float, steps: int
) -> Measurement:
    with deploy(settings) as deployment:
        server = deployment.server
        pids = engine_pids(settings, server, deployment.worker)

        empty = stored_bytes(server.db)
        speed = load.drive(server.address, run_of(steps), seconds, pids, steps)
        server.stop()
        return Measurement(speed, stored_bytes(server.db) - empty)


def _round(contenders: Mapping[str, Contender], number: int, seconds: float) -> dict[str, Measurement]:
    return {
        subject_of(name, steps): contenders[name](seconds, steps)
        for steps in (STEPS, MANY_STEPS)
        for name in rotated(contenders, number)
        if steps == STEPS or name not in _SLOW
    }


def _samples(measurements: Mapping[str, Measurement]) -> Samples:
    samples = {}
    for name, (speed, grown_bytes) in measurements.items():
        samples[name, RATE] = speed.steps_per_second
        samples[name, LATENCY] = speed.latency_ms
        samples[name, "p99_latency_ms"] = speed.p99_latency_ms
        samples[name, "cpu_ms_per_step"] = speed.cpu_ms_per_step
        if grown_bytes is not None:
            samples[name, "bytes_per_step"] = grown_bytes / speed.steps_done
    return samples


def _ratios(figures: list[Figure]) -> list[Figure]:
    found = {(figure.subject, figure.metric): figure for figure in figures}
    ratios = []
    for (metric, ours, theirs), steps in product(_RATIOS, (STEPS, MANY_STEPS)):
        keys = [(subject_of(name, steps), metric) for name in (ours, *theirs)]
        if all(key in found for key in keys):
            numerator, *others = (found[key] for key in keys)
            ratios.append(numerator.over(max(others, key=lambda each: each.median)))
    return ratios
