"""Scenario: whether many ended runs and a large backlog slow anything down."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from lib.benchmark import load
from lib.benchmark.results import Result, Samples, figures_of, ratio_of, samples_for
from lib.benchmark.settings import Settings
from lib.benchmark.support import large_database, resource_usage
from lib.benchmark.support.database import new_database
from lib.benchmark.support.deployment import with_worker
from lib.benchmark.support.large_database import Kind
from lib.benchmark.workload import STEPS
from lib.processes import Server
from perdure import Client, RunStatus, RunSummary

_ENDED_RUNS = 1_000_000
_ENDED_PER_UNSERVED = 10
_PAGE = 100
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class _Filter:
    statuses: Sequence[RunStatus] = ()
    name: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)

    def admits(self, run: Kind | RunSummary) -> bool:
        return (
            (not self.statuses or run.status in self.statuses)
            and self.name in (None, run.name)
            and self.labels.items() <= run.labels.items()
        )


_FILTERS = {
    "no filter": _Filter(),
    "common status": _Filter([RunStatus.COMPLETED]),
    "rare status": _Filter([RunStatus.CANCELLED]),
    "several statuses": _Filter([status for status in RunStatus if status.is_terminal]),
    "open runs": _Filter([status for status in RunStatus if not status.is_terminal]),
    "common name": _Filter(name="order"),
    "rare name": _Filter(name="audit"),
    "label": _Filter(labels={"region": "eu"}),
    "label and status": _Filter([RunStatus.FAILED], labels={"region": "eu"}),
    "name and status": _Filter([RunStatus.FAILED], name="order"),
}


def run(settings: Settings) -> Result:
    # `least` ensures that even the smaller database, at a tenth of the size, contains the runs that `fill` really
    # runs and at least one copy of them.
    sizes = {
        f"{size:,} runs": size for size in settings.sizes(_ENDED_RUNS, least=20 * large_database.ORIGINALS)
    }

    with ExitStack() as stack:
        # Filling a database takes minutes, so the rounds share the databases. A round adds few runs to them.
        dbs = {subject: stack.enter_context(new_database(settings.postgres)) for subject in sizes}
        held = {
            subject: large_database.fill(dbs[subject], size, size // _ENDED_PER_UNSERVED)
            for subject, size in sizes.items()
        }

        rounds = []
        for _ in settings.rounds("stored"):
            with new_database(settings.postgres) as empty:
                samples = _measure(settings, "empty", empty, held=[])
            for subject, db in dbs.items():
                samples |= _measure(settings, subject, db, held[subject])
            rounds.append(samples)

    return Result(
        f"a new server on ended runs of {STEPS} steps, and a tenth as many ready stages that no worker serves",
        figures=figures_of(rounds),
        ratios=[ratio_of(rounds, "steps_per_second", subject, "empty") for subject in sizes],
        notes=[
            f"A page is the first {_PAGE} runs of a list. With two filters, each matches many runs and both match few.",
            *resource_usage.notes(settings),
        ],
    )


def _measure(settings: Settings, subject: str, db: str, held: list[Kind]) -> Samples:
    launched = time.perf_counter()
    with Server(db) as server:
        start_seconds = time.perf_counter() - launched

        with with_worker(server):
            pages = _time_pages(server.address, held) if held else {}
            speed = load.drive(server.address, load.PIPELINE, settings.seconds)

        samples = samples_for(
            subject,
            steps_per_second=speed.steps_per_second,
            start_seconds=start_seconds,
            server_peak_mib=resource_usage.peak_mib(server),
        )
        server.stop()

    return samples | {(f"{subject}, {name}", "page_ms"): seconds * 1000 for name, seconds in pages.items()}


def _time_pages(address: str, held: list[Kind]) -> dict[str, float]:
    seconds = {}
    with Client(address) as client:
        # This call connects, so that connecting is not timed as part of the first page.
        client.workers()

        for name, wanted in _FILTERS.items():
            start = time.perf_counter()
            page = client.runs(
                status=wanted.statuses or None, name=wanted.name, labels=wanted.labels, limit=_PAGE
            )
            seconds[name] = time.perf_counter() - start
            _check_page(page, wanted, held)

        start = time.perf_counter()
        found = client.find_run(large_database.OLDEST_KEY)
        seconds["idempotency key"] = time.perf_counter() - start

        if found is None or found.result(_TIMEOUT_SECONDS) != STEPS:
            raise RuntimeError(f"the oldest key gave {found}, and not a run that counted to {STEPS}")
    return seconds


def _check_page(page: list[RunSummary], wanted: _Filter, held: list[Kind]) -> None:
    least = min(sum(kind.runs for kind in held if wanted.admits(kind)), _PAGE)
    ids = [each.id for each in page]

    if len(page) < least or not all(map(wanted.admits, page)) or ids != sorted(set(ids), reverse=True):
        raise RuntimeError(f"{wanted} should list {least} runs, newest first, but gave {page!r:.1000}")
