"""Scenario: throughput, latency and cost of short runs, beside the peers."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from lib.benchmark import load
from lib.benchmark.peers import dbos, restate, temporal
from lib.benchmark.peers.peer import Contender, Measurement, Peer, PeerUnavailable
from lib.benchmark.results import Figure, Result, Samples, figures_of
from lib.benchmark.settings import Settings, rotated
from lib.benchmark.support.database import stored_bytes
from lib.benchmark.support.deployment import deploy
from lib.benchmark.workload import IN_FLIGHT, STEPS
from lib.postgres import postgres_programs, throwaway_postgres

RATE = "steps_per_second"
LATENCY = "latency_ms"

_METRICS = (RATE, LATENCY, "p99_latency_ms", "cpu_ms_per_step", "bytes_per_step")

# The ratios to report. Each entry is a metric, the Perdure contender to use as the numerator, and another engine's
# contenders, of which the one with the highest median is the denominator.
_RATIOS = [
    (RATE, "Perdure pipeline, SQLite", ["Restate inline"]),
    (RATE, "Perdure pipeline, SQLite", ["Temporal activities"]),
    (RATE, "Perdure workflow, SQLite", ["Restate dispatched"]),
    (LATENCY, "Perdure pipeline, SQLite", ["Restate inline"]),
    (RATE, "Perdure pipeline, PostgreSQL", ["DBOS in-process", "DBOS queued"]),
    (RATE, "Perdure workflow, PostgreSQL", ["DBOS in-process", "DBOS queued"]),
    (LATENCY, "Perdure pipeline, PostgreSQL", ["DBOS queued"]),
]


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
        f"runs of {STEPS} no-op steps; throughput and CPU with {IN_FLIGHT} in flight, latency of a lone run",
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
        f"Perdure pipeline, {db}": partial(_measure_perdure, settings, load.PIPELINE),
        f"Perdure workflow, {db}": partial(_measure_perdure, settings, load.WORKFLOW),
    }


def _measure_perdure(settings: Settings, run_once: load.RunOnce, seconds: float) -> Measurement:
    with deploy(settings) as deployment:
        server = deployment.server
        pids = [each.pid for each in (server, deployment.worker, settings.postgres) if each]

        empty = stored_bytes(server.db)
        speed = load.drive(server.address, run_once, seconds, pids)
        server.stop()
        return Measurement(speed, stored_bytes(server.db) - empty)


def _round(contenders: Mapping[str, Contender], number: int, seconds: float) -> dict[str, Measurement]:
    return {name: contenders[name](seconds) for name in rotated(contenders, number)}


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
    return [
        found[ours, metric].over(max((found[name, metric] for name in theirs), key=lambda each: each.median))
        for metric, ours, theirs in _RATIOS
        if all((name, metric) in found for name in (ours, *theirs))
    ]
