"""Scenario: what an open dashboard costs the engine, and how long the page of the largest run takes."""

import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from threading import Event

from lib.benchmark import handlers, load
from lib.benchmark.results import Result, Samples, figures_of, ratio_of, samples_for
from lib.benchmark.settings import Settings, rotated
from lib.benchmark.support.background import in_thread
from lib.benchmark.support.deployment import deploy, engine_pids
from lib.benchmark.workload import IN_FLIGHT, STEPS
from lib.environment import ROOT
from lib.processes import Server
from perdure import Client

_METRICS = ("steps_per_second", "cpu_ms_per_step")
_SCRIPT = ROOT / "server" / "perdure_server" / "web" / "dashboard" / "static" / "live.js"
# The load lasts this many times the usual length, so that the page is updated several times.
_LENGTH_FACTOR = 3


def run(settings: Settings) -> Result:
    rounds = [_round(settings, number) for number in settings.rounds("dashboard")]
    return Result(
        f"pipelines of {STEPS} no-op steps with {IN_FLIGHT} in flight, with the front page closed and open",
        figures=figures_of(rounds),
        ratios=[ratio_of(rounds, metric, "open", "closed") for metric in _METRICS],
        notes=[
            "The page is fetched at the pace of its own script. No browser runs, since one would share the cores."
        ],
    )


def _round(settings: Settings, number: int) -> Samples:
    samples: Samples = {}
    for side in rotated(["closed", "open"], number):
        with deploy(settings) as deployment:
            server = deployment.server
            pids = engine_pids(settings, server, deployment.worker)
            began = time.perf_counter()
            with ExitStack() as stack:
                updates = stack.enter_context(_watching(server)) if side == "open" else []
                speed = load.drive(server.address, load.PIPELINE, settings.seconds * _LENGTH_FACTOR, pids)
            elapsed = time.perf_counter() - began

        samples |= samples_for(side, **{metric: getattr(speed, metric) for metric in _METRICS})
        if updates:
            # The page costs less than the machine's noise, so the ratio of open to closed can't measure it. Use the
            # time that the server reports for each fetch instead.
            share = sum(updates) / 1000 / elapsed
            samples |= samples_for(
                side, percent_of_time_on_the_page=100 * share, slowest_page_ms=max(updates)
            )
    return samples | _largest_run(settings)


def _largest_run(settings: Settings) -> Samples:
    size = settings.size(100_000)
    with deploy(settings) as deployment, Client(deployment.server.address, timeout=120) as client:
        started = client.start(load.wide(handlers.count, [None] * (size - 1)))
        began = time.perf_counter()
        _fetch(deployment.server, f"/runs/{started.id}")
        return samples_for(f"a run of {size:,} stages, at work", page_ms=(time.perf_counter() - began) * 1000)


@contextmanager
def _watching(server: Server) -> Iterator[list[float]]:
    """Keep fetching the front page as often as live.js would.

    Yield a list, to which the server's time for each fetch is appended, in milliseconds.
    """
    pace = {name: int(value) for name, value in re.findall(r"const (\w+) = ([\d_]+);", _SCRIPT.read_text())}
    updates: list[float] = []

    def watch(done: Event) -> None:
        while not done.is_set():
            updates.append(_fetch(server, "/"))
            pause = updates[-1] * pace["PAUSE_PER_WORK"]
            done.wait(min(max(pause, pace["LEAST_PAUSE"]), pace["LONGEST_PAUSE"]) / 1000)

    with in_thread(watch):
        yield updates


def _fetch(server: Server, path: str) -> float:
    with closing(HTTPConnection(str(server.url).removeprefix("http://"), timeout=60)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        text = response.read()
        if response.status != 200:
            raise RuntimeError(f"{path} answered {response.status}: {text!r}")
        return float(response.headers["Server-Timing"].partition("dur=")[2])
