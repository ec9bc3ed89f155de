"""Scenario: what keys, TLS, metrics and policies cost together."""

import ssl
from contextlib import AbstractContextManager, closing
from http.client import HTTPSConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event
from typing import Any

from lib.benchmark import handlers, load
from lib.benchmark.results import Result, Samples, figures_of, ratio_of, samples_for
from lib.benchmark.settings import Settings, rotated
from lib.benchmark.support.background import in_thread
from lib.benchmark.support.database import new_database
from lib.benchmark.support.deployment import engine_pids, with_worker
from lib.benchmark.workload import IN_FLIGHT, STEPS, Speed
from lib.certificates import write_certificates
from lib.processes import Server
from perdure import Breaker, Client, Policy, Rate, Retry

_METRICS = ("steps_per_second", "latency_ms", "cpu_ms_per_step")
_SCRAPE_SECONDS = 1

# These policies match every stage, but their limits are too high to hold any stage back.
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
    sides = {"plain": _plain, "guarded": _guarded}
    speeds = {name: sides[name](settings) for name in rotated(sides, number)}

    samples: Samples = {}
    for name in sides:
        samples |= samples_for(name, **{metric: getattr(speeds[name], metric) for metric in _METRICS})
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
    """Make the server require API keys, create the policies, and return a viewer, a worker and an operator key."""
    with Client(server.address, api_key="", tls=authority) as keyless:
        admin_key = keyless.keys.create("admin").key

    with Client(server.address, api_key=admin_key, tls=authority) as admin:
        for policy in _MATCHING + _OTHERS:
            admin.policies.put(policy)
        return {role: admin.keys.create(role).key for role in ("viewer", "worker", "operator")}


def _scraping(server: Server, authority: Path, key: str) -> AbstractContextManager[None]:
    address = str(server.url).removeprefix("https://")
    context = ssl.create_default_context(cafile=authority)

    def scrape(done: Event) -> None:
        with closing(HTTPSConnection(address, context=context, timeout=60)) as connection:
            while not done.wait(_SCRAPE_SECONDS):
                connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {key}"})
                response = connection.getresponse()
                text = response.read()
                if response.status != 200:
                    raise RuntimeError(f"/metrics answered {response.status}: {text!r}")

    return in_thread(scrape)


def _measure(settings: Settings, server: Server, worker_env: dict[str, str], access: dict[str, Any]) -> Speed:
    with with_worker(server, worker_env, **access) as deployment:
        pids = engine_pids(settings, server, deployment.worker)
        return load.drive(server.address, load.PIPELINE, settings.seconds, pids, **access)
