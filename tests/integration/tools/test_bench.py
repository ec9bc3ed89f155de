"""The benchmark runs, and reports what it should. Nothing here depends on speed."""

import json
import subprocess
import sys
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from xml.etree import ElementTree

import grpc
import pytest

from lib.benchmark.cli import SCENARIOS
from lib.benchmark.scenarios.bystander import targets
from lib.benchmark.scenarios.bystander.loads import LOADS
from lib.benchmark.support import start_load
from lib.benchmark.support.deployment import engine_pids
from lib.environment import ROOT
from lib.postgres import postgres_programs
from perdure.v1 import run_service_pb2 as wire
from perdure.v1 import run_service_pb2_grpc as services

Labels = set[tuple[str, str]]

RATE, LATENCY, PEAK = "steps_per_second", "latency_ms", "server_peak_mib"


def grid(subjects: Iterable[str], *metrics: str) -> Labels:
    return set(product(subjects, metrics))


FOOTPRINT = ("resident_mib", "percent_of_a_core")
SHAPES = ("chain", "fan-out", "queued")
STORED = ("200 runs", "2,000 runs")
PAYLOADS = ("payloads of 100 bytes", "payloads of 1,049 bytes")
CONTEXTS = ("context of 102 bytes", "context of 1,049 bytes")
LISTS = (
    *("no filter", "common status", "rare status", "several statuses", "open runs", "common name"),
    *("rare name", "label", "label and status", "name and status", "idempotency key"),
)
INTERFACES = (
    *("plain handlers", "a log line before each step", "models of 2 KB", "steps of 20 ms"),
    *("signal ping-pong", "a gather of 2", "Client on threads", "embedded", "Environment"),
)
READINGS = ("chunks, live", "chunks, stored", "chunks, as server-sent events")
ENCRYPTED = ("pipeline", "workflow", "pipeline with 10 KB inputs")
LAYOUTS = ("2 servers", "4 servers", "1 server, 2 ms away")

FIGURES = {
    "steps": grid(
        (f"Perdure {kind}, SQLite, {steps} steps" for kind in ("pipeline", "workflow") for steps in (3, 30)),
        *(RATE, LATENCY, "p99_latency_ms", "cpu_ms_per_step", "bytes_per_step"),
    ),
    "interfaces": grid(["async handlers", *INTERFACES], RATE, LATENCY),
    "entities": grid(
        (f"Perdure {kind}, {keys}" for kind in ("entity", "run.call") for keys in ("2 keys", "1 key")),
        *("calls_per_second", LATENCY, "cpu_ms_per_call"),
    ),
    "entity-growth": grid(
        ["empty", "1,000 idle entities, 100 earlier calls"], "calls_per_second", LATENCY, *FOOTPRINT
    )
    | grid(["1 waiting", "10 waiting"], "calls_per_second"),
    "streams": {("a run of one step", LATENCY)}
    | grid(["a lone reader", "2 readers"], LATENCY, "p99_latency_ms", "last_chunk_ms")
    | grid((f"{size} {way}" for size in (10, 100) for way in READINGS), "us_per_chunk"),
    "servers": grid(["1 server", *LAYOUTS], RATE, LATENCY, "cpu_ms_per_step", "postgresql_cpu_ms_per_step"),
    "idle": grid(["server", "worker"], *FOOTPRINT),
    "signal": grid(["after a signal", "after a handler"], LATENCY),
    "waiting": grid(["server"], *FOOTPRINT),
    "timers": grid(["after timers", "ready"], "stages_per_second") | {("due times", "spread_ms")},
    "environment": grid(["import", "start", "4 days"], "seconds"),
    "history": grid(["2 steps", "20 steps"], "ms_per_step")
    | grid(["cold replay of 2", "cold replay of 20"], "seconds"),
    "gather": {("10 steps", "seconds")},
    "suspended": grid(["server", "worker"], *FOOTPRINT),
    "stored": grid(["empty", *STORED], RATE, "start_seconds", PEAK)
    | grid(map(", ".join, product(STORED, LISTS)), "page_ms"),
    "large": grid(
        (f"{shape} of {stages}" for shape in SHAPES for stages in (10, 100)),
        *("seconds", "ms_per_stage", "small_median_ms", "small_worst_ms", PEAK),
    ),
    "workers": grid(
        ["1 worker", "2 workers", "20 workers"],
        *(RATE, LATENCY, "idle_server_percent_of_a_core", "idle_server_mib", PEAK),
        "server_and_client_cpu_ms_per_step",
    ),
    "handlers": grid(["async", "sync", *PAYLOADS], RATE, LATENCY, PEAK)
    | grid(PAYLOADS, "mib_per_second")
    | grid(["no context", *CONTEXTS], "seconds", PEAK),
    "processes": grid(["thread", "process"], LATENCY)
    | grid((f"{kind}, {count} at once" for kind in ("thread", "process") for count in (1, 2)), "seconds"),
    "overload": {("capacity", "accepted_per_second")}
    | grid(
        ["0.3 x capacity", "3 x capacity"],
        *("offered_per_second", "accepted_per_second", "refused_per_second", "other_statuses"),
        *("withheld", "slowest_answer_ms", PEAK, "leases_lost"),
    ),
    "startup": grid(["import perdure", "first result"], "seconds"),
    "guarded": grid(["plain", "guarded"], RATE, LATENCY, "cpu_ms_per_step"),
    "encryption": grid(map(", ".join, product(ENCRYPTED, ["plain", "encrypted"])), RATE, "cpu_ms_per_step"),
    "blobs": grid(["a checked copy", "upload", "download"], "mib_per_second")
    | grid(["a small upload", "a small download"], LATENCY)
    | {("server", "peak_mib")},
    "languages": grid(["Python", "Go", "Node"], RATE, LATENCY, "cpu_ms_per_step", "worker_cpu_ms_per_step"),
    "dashboard": grid(["closed", "open"], RATE, "cpu_ms_per_step")
    | grid(["open"], "percent_of_time_on_the_page", "slowest_page_ms")
    | grid(["a run of 100 stages, at work"], "page_ms"),
}

RATIOS = {
    "interfaces": grid((f"{name} / async handlers" for name in INTERFACES), RATE),
    "entity-growth": grid(
        ["1,000 idle entities, 100 earlier calls / empty", "10 waiting / 1 waiting"], "calls_per_second"
    ),
    "streams": {("a lone reader / a run of one step", LATENCY)}
    | grid((f"100 {way} / 10 {way}" for way in READINGS), "us_per_chunk"),
    "servers": grid((f"{name} / 1 server" for name in LAYOUTS), "cpu_ms_per_step"),
    "signal": {("after a signal / after a handler", LATENCY)},
    "timers": {("after timers / ready", "stages_per_second")},
    "history": {("20 steps / 2 steps", "ms_per_step")},
    "stored": grid((f"{size} / empty" for size in STORED), RATE),
    "large": grid((f"{shape} of 100 / {shape} of 10" for shape in SHAPES), "ms_per_stage"),
    "workers": grid(["2 workers / 1 worker", "20 workers / 1 worker"], RATE, LATENCY),
    "handlers": grid(["sync / async"], RATE, LATENCY)
    | grid((f"{context} / no context" for context in CONTEXTS), "seconds"),
    "processes": {("process / thread", LATENCY)}
    | grid((f"{kind}, 2 at once / {kind}, 1 at once" for kind in ("thread", "process")), "seconds"),
    "encryption": grid((f"{work}, encrypted / {work}, plain" for work in ENCRYPTED), RATE),
    "blobs": grid(["upload / a checked copy", "download / a checked copy"], "mib_per_second"),
    "guarded": grid(["guarded / plain"], RATE, LATENCY, "cpu_ms_per_step"),
    "languages": grid(["Go / Python", "Node / Python"], RATE, LATENCY),
    "dashboard": grid(["open / closed"], RATE, "cpu_ms_per_step"),
}


def bench(scenario: str, *flags: str) -> dict[str, Any]:
    tiny = ["--repeats", "1", "--seconds", "0.2", "--scale", "0.001", "--no-peers", "--json"]
    command = [sys.executable, str(ROOT / "tools" / "bench"), scenario, *tiny, *flags]
    return json.loads(subprocess.check_output(command))["scenarios"][scenario]


def labels(figures: list[dict[str, Any]]) -> Labels:
    return {(figure["subject"], figure["metric"]) for figure in figures}


@pytest.mark.parametrize("scenario", sorted(SCENARIOS.keys() - {"bystander"}))
def test_a_scenario_reports_its_figures_as_json(scenario: str) -> None:
    result = bench(scenario, "--db", "sqlite")

    assert labels(result["figures"]) == FIGURES[scenario]
    assert labels(result["ratios"]) == RATIOS.get(scenario, set())

    for figure in result["figures"] + result["ratios"]:
        [sample] = figure["samples"]
        assert figure["min"] == figure["median"] == figure["max"] == sample >= 0


@pytest.mark.skipif(postgres_programs() is None, reason="PostgreSQL is not installed")
def test_steps_measures_and_charts_both_databases(tmp_path: Path) -> None:
    result = bench("steps", "--chart", str(tmp_path / "chart.svg"))

    drawn = set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    for kind, db in product(["pipeline", "workflow"], ["SQLite", "PostgreSQL"]):
        assert f"Perdure {kind}, {db}" in drawn
    for peer in ("Restate", "Temporal", "DBOS"):
        assert f"SKIPPED {peer}: --no-peers was given." in result["notes"]


@pytest.mark.parametrize("load", LOADS)
def test_a_load_is_measured_beside_a_bystander(load: str) -> None:
    db = LOADS[load].only_on or "sqlite"
    if db == "postgresql" and postgres_programs() is None:
        pytest.skip("PostgreSQL is not installed")

    result = bench("bystander", "--db", db, "--load", load, "--size", "tenth")

    assert not [note for note in result["notes"] if note.startswith("FAILED")]
    metrics = {metric for _, metric in labels(result["figures"])}
    assert metrics >= {"worst_wait_seconds", "server_peak_mb", "cpu_seconds"}


def test_the_bystander_scenario_names_each_aim_that_is_missed() -> None:
    small = {"worst_wait_seconds": 0.1, "server_peak_mb": 100, "cpu_seconds": 1, "kept_rows": 200}
    rows = {
        "good": {"tenth": small, "full": small | {"cpu_seconds": 11}},
        "slow": {"full": small | {"worst_wait_seconds": 0.6, "server_peak_mb": 501}},
        "steep": {"tenth": small, "full": small | {"cpu_seconds": 30, "kept_rows": 2000}},
    }

    assert targets.conclusion(rows) == [
        "MISSED slow: worst_wait_seconds is 0.60, over 0.5; server_peak_mb is 501.00, over 500",
        "MISSED steep: cpu_seconds grows 30.0 times, over 15; kept_rows grows 10.0 times, over 3",
        "1 of the 3 parts that were measured meet the aims.",
    ]


def test_a_part_whose_load_failed_at_full_size_does_not_meet_the_aims() -> None:
    rows = {"crashed": {"tenth": {"worst_wait_seconds": 0.1, "server_peak_mb": 100}}}

    assert targets.conclusion(rows, ["tenth"]) == ["1 of the 1 parts that were measured meet the aims."]
    assert targets.conclusion(rows, ["tenth", "full"]) == [
        "MISSED crashed: it has no figures at the size 'full'",
        "0 of the 1 parts that were measured meet the aims.",
    ]


def test_the_engines_cpu_time_includes_postgresql_if_it_is_in_use() -> None:
    stand_in: Any = SimpleNamespace
    server, worker, postgres = (stand_in(pid=pid) for pid in (11, 12, 13))

    assert engine_pids(stand_in(postgres=None), server, worker) == [11, 12]
    assert engine_pids(stand_in(postgres=postgres), server, worker) == [11, 12, 13]


class Refusing(services.RunServiceServicer):
    """Refuses the whole first call. In each later call, accepts one start, fails another and refuses the rest."""

    calls = 0

    async def StartRuns(self, request: wire.StartRunsRequest, context: Any) -> wire.StartRunsResponse:
        self.calls += 1
        if self.calls == 1:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "busy")

        reply = wire.StartRunsResponse()
        reply.answers.add().started.run_id = "accepted"
        reply.answers.add().refused.code = grpc.StatusCode.UNAVAILABLE.value[0]
        for _ in request.requests[2:]:
            reply.answers.add().refused.code = grpc.StatusCode.RESOURCE_EXHAUSTED.value[0]
        return reply


async def test_a_start_counts_as_refused_whether_it_or_its_call_was() -> None:
    server, service = grpc.aio.server(), Refusing()
    services.add_RunServiceServicer_to_server(service, server)
    port = server.add_insecure_port("127.0.0.1:0")

    await server.start()
    try:
        tally = await start_load.at_rate(f"127.0.0.1:{port}", 0.3, starts_per_second=20 * start_load.BATCH)
    finally:
        await server.stop(None)

    answered = service.calls - 1
    assert tally.offered == service.calls * start_load.BATCH
    assert len(tally.accepted) == tally.errors["UNAVAILABLE"] == answered
    assert tally.errors["RESOURCE_EXHAUSTED"] == tally.offered - 2 * answered
