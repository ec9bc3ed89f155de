"""Scenario: what it costs to have many workers connected."""

import sys
import time
from contextlib import ExitStack

from lib.benchmark import load
from lib.benchmark.results import Result, Samples, figures_of, ratio_of, samples_for
from lib.benchmark.settings import Settings
from lib.benchmark.support import resource_usage
from lib.benchmark.support.database import new_database
from lib.environment import ROOT
from lib.processes import Process, Server
from perdure import Client

_WORKERS = 500
_PROCESSES = 20
_CHECK_INTERVAL_SECONDS = 0.25
_TIMEOUT_SECONDS = 120

_ALONE = "1 worker"


def run(settings: Settings) -> Result:
    many = {f"{count:,} workers": count for count in settings.sizes(_WORKERS, least=20)}

    rounds = []
    for _ in settings.rounds("workers"):
        samples = _measure(settings, _ALONE, 1)
        for subject, count in many.items():
            samples |= _measure(settings, subject, count)
        rounds.append(samples)

    return Result(
        f"the pipeline of the steps scenario, on workers that each have a connection, in up to {_PROCESSES} processes",
        figures=figures_of(rounds),
        ratios=[
            ratio_of(rounds, metric, subject, _ALONE)
            for metric in ("steps_per_second", "latency_ms")
            for subject in many
        ],
        notes=[
            f"Before the load, the idle server is watched for {resource_usage.watch_seconds(settings):g} s.",
            *resource_usage.notes(settings),
        ],
    )


def _measure(settings: Settings, subject: str, count: int) -> Samples:
    shares = [len(range(first, count, _PROCESSES)) for first in range(min(count, _PROCESSES))]

    with new_database(settings.postgres) as db, Server(db) as server, ExitStack() as stack:
        command = [sys.executable, "-m", "lib.benchmark.support.worker_pool", server.address]
        pools = [stack.enter_context(Process(*command, share, cwd=ROOT / "tools")) for share in shares]

        _wait_for_all(server, pools, count)
        idle = resource_usage.watch(settings, {"server": server})
        speed = load.drive(server.address, load.PIPELINE, settings.seconds, [server.pid])
        peak_mib = resource_usage.peak_mib(server)
        _wait_for_all(server, pools, count)

    return samples_for(
        subject,
        steps_per_second=speed.steps_per_second,
        latency_ms=speed.latency_ms,
        server_and_client_cpu_ms_per_step=speed.cpu_ms_per_step,
        idle_server_percent_of_a_core=idle["server", "percent_of_a_core"],
        idle_server_mib=idle["server", "resident_mib"],
        server_peak_mib=peak_mib,
    )


def _wait_for_all(server: Server, pools: list[Process], count: int) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    with Client(server.address) as client:
        while (connected := len(client.workers())) != count:
            if time.monotonic() > deadline or not all(pool.alive for pool in pools):
                outputs = "\n".join(each.output for each in (server, *pools))
                raise RuntimeError(f"{connected} of {count} workers are connected:\n{outputs}")
            time.sleep(_CHECK_INTERVAL_SECONDS)
