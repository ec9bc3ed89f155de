"""Scenario: what keys, TLS, metrics and policies cost together."""

import asyncio
import ssl
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPSConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event
from typing import Any

from _certificates import write_certificates
from _environment import ROOT
from _processes import Server, Worker, wait_until
from benchmark import handlers, load
from benchmark.database import new_database
from benchmark.results import Result, Samples, about, figures_of, ratio_of
from benchmark.settings import Settings
from benchmark.workload import IN_FLIGHT, STEPS, Speed, measure
from perdure import AsyncClient, Breaker, Client, Policy, Rate, Retry

_METRICS = ("steps_per_second", "latency_ms", "cpu_ms_per_step")
_SCRAPE_SECONDS = 1

# Their limits are too high to hold anything back.
_MATCHING = [
    Policy("default-retry", retry=Retry(3)),
    Policy("steps-timeout", pipeline="steps", timeout=60),
    Policy("count-limits", handler=handlers.count, rate=Rate(1_000_000), breaker=Breaker()),
    Policy("each-tenant", concurrency=10_000, per_label="tenant"),
]
_OTHERS = [
    Policy("charge-limits", handler="charge", concurrency=20, breaker=Breaker()),
    Policy("charge-retry", handler="charge", retry=Retry(8)),
    Policy("email-rate", handler="send_email", rate=Rate(50)),
    Policy("reports", pipeline="report", concurrency=4),
    Policy("free-plan", labels={"plan": "free"}, rate=Rate(100, per=60), per_label="tenant"),
    Policy("imports", labels={"kind": "import"}, timeout=3600),
]


def run(settings: Settings) -> Result:
    rounds = [_round(settings, number) for number in settings.rounds("guarded")]
    return Result(
        f"pipelines of {STEPS} no-op steps with {IN_FLIGHT} in flight, with and without every guard",
        figures=figures_of(rounds),
        ratios=[ratio_of(rounds, metric, "guarded", "plain") for metric in _METRICS],
        notes=[
            f"Guarded has keys, TLS, metrics that are scraped every second, and {len(_MATCHING + _OTHERS)} "
            f"policies, of which {len(_MATCHING)} match every stage. Plain has none, and --http off.",
        ],
    )


def _round(settings: Settings, number: int) -> Samples:
    # The order alternates, so that neither always has the same place.
    sides = [("plain", _plain), ("guarded", _guarded)][:: -1 if number % 2 else 1]
    speeds = {name: side(settings) for name, side in sides}

    samples: Samples = {}
    for name in ("plain", "guarded"):
        samples |= about(name, **{metric: getattr(speeds[name], metric) for metric in _METRICS})
    return samples


def _plain(settings: Settings) -> Speed:
    with new_database(settings.postgres) as db, Server(db, "--http", "off") as server:
        return _measure(settings, server, {}, {"api_key": "", "tls": False})


def _guarded(settings: Settings) -> Speed:
    with TemporaryDirectory(prefix="perdure-bench-") as folder, new_database(settings.postgres) as db:
        authority, certificate = write_certificates(Path(folder), "127.0.0.1")

        with Server(db, "--tls-cert", certificate, "--tls-key", certificate) as server:
            keys = _guard(server, authority)
            worker_env = {"PERDURE_API_KEY": keys["worker"], "PERDURE_TLS": str(authority)}

            with _scraping(server, authority, keys["viewer"]):
                return _measure(settings, server, worker_env, {"api_key": keys["operator"], "tls": authority})


def _guard(server: Server, authority: Path) -> dict[str, str]:
    """Put the policies, and return a key for each role."""
    with Client(server.address, api_key="", tls=authority) as keyless:
        admin_key = keyless.keys.create("admin").key

    with Client(server.address, api_key=admin_key, tls=authority) as admin:
        for policy in _MATCHING + _OTHERS:
            admin.policies.put(policy)
        return {role: admin.keys.create(role).key for role in ("viewer", "worker", "operator")}


@contextmanager
def _scraping(server: Server, authority: Path, key: str) -> Iterator[None]:
    address, done = str(server.url).removeprefix("https://"), Event()
    context = ssl.create_default_context(cafile=authority)

    def scrape() -> None:
        with closing(HTTPSConnection(address, context=context, timeout=60)) as connection:
            while not done.wait(_SCRAPE_SECONDS):
                connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {key}"})
                response = connection.getresponse()
                text = response.read()
                if response.status != 200:
                    raise RuntimeError(f"/metrics answered {response.status}: {text!r}")

    with ThreadPoolExecutor(1) as pool:
        scraper = pool.submit(scrape)
        try:
            yield
        finally:
            done.set()
        scraper.result()


def _measure(settings: Settings, server: Server, worker_env: dict[str, str], access: dict[str, Any]) -> Speed:
    async def drive(pids: list[int]) -> Speed:
        async with AsyncClient(server.address, **access) as client:
            return await measure(lambda: load.PIPELINE(client), settings.seconds, pids)

    with Worker("benchmark.handlers:app", server.address, env=worker_env, cwd=ROOT / "tools") as worker:
        with Client(server.address, **access) as client:
            wait_until(client.workers, "the worker to ask for work")
        return asyncio.run(drive([each.pid for each in (server, worker, settings.postgres) if each]))
