"""Runs each load at each size on each database, and collects what was measured."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from lib.benchmark.results import Figure, Result
from lib.benchmark.scenarios.bystander import caller, targets
from lib.benchmark.scenarios.bystander.harness import MEMORY_CAP_BYTES, TIMEOUT_SECONDS, Harness
from lib.benchmark.scenarios.bystander.loads import LOADS, Load
from lib.benchmark.scenarios.bystander.targets import Row
from lib.benchmark.settings import Settings
from lib.benchmark.support.database import new_database
from lib.postgres import postgres_programs, throwaway_postgres

SIZES = ("tenth", "full")
_DATABASES = {"sqlite": "SQLite", "postgresql": "PostgreSQL"}


def run(settings: Settings) -> Result:
    rows: dict[str, Row] = {}
    notes = []

    for on_one in _each_database(settings):
        for name in settings.loads or LOADS:
            if LOADS[name].only_on in (None, on_one.db):
                notes += _measure(on_one, name, rows)
    if not settings.db and not postgres_programs():
        notes.append("SKIPPED PostgreSQL: its server programs are not installed.")

    return Result(
        f"each load beside a caller that makes a tiny write and a tiny start every {caller.INTERVAL_SECONDS:g} s",
        figures=[
            Figure(f"{subject}, {size}", metric, [sample])
            for subject, row in rows.items()
            for size, metrics in row.items()
            for metric, sample in metrics.items()
        ],
        ratios=[
            Figure(f"{subject}, full / tenth", metric, [ratio])
            for subject, row in rows.items()
            for metric, ratio in targets.growth(row).items()
        ],
        summary=targets.table(rows),
        notes=[
            f"There is one round. A server may have {MEMORY_CAP_BYTES / 2**30:g} GiB, and its peak is that since "
            "it started. CPU includes PostgreSQL's, and what the bystander's calls cost.",
            *notes,
            *targets.conclusion(rows, [settings.only_size] if settings.only_size else SIZES),
        ],
    )


def _each_database(settings: Settings) -> Iterator[Settings]:
    if settings.db:
        yield settings
        return

    yield replace(settings, db="sqlite")
    if postgres_programs():
        with throwaway_postgres() as postgres:
            yield replace(settings, db="postgresql", postgres=postgres)


def _measure(settings: Settings, name: str, rows: dict[str, Row]) -> list[str]:
    """Add the load's parts to `rows`, and return a note for each size at which the load failed."""
    load, database = LOADS[name], _DATABASES[str(settings.db)]
    failures = []

    for size, count in zip(SIZES, settings.sizes(load.full_size, least=20), strict=True):
        if settings.only_size not in (None, size):
            continue
        if sys.stderr.isatty():
            print(f"bystander: {name}, {database}, {size}\033[K", end="\r", file=sys.stderr)

        with new_database(settings.postgres) as db, ExitStack() as stack:
            harness = Harness(settings, db, stack)
            if reason := asyncio.run(_apply(load, harness, count)):
                after = f", after {list(harness.parts)[-1]}" if any(harness.parts) else ""
                failures.append(f"FAILED {name}, {database}, {size}{after}: {reason}")

        for part, metrics in harness.parts.items():
            subject = f"{name}: {part}, {database}" if part else f"{name}, {database}"
            rows.setdefault(subject, {})[size] = metrics
    return failures


async def _apply(load: Load, harness: Harness, count: int) -> str | None:
    """Apply the load, and return why it failed, if it did."""
    applying = asyncio.ensure_future(load.apply(harness, count))
    exiting = asyncio.ensure_future(
        harness.until(lambda: not all(server.alive for server in harness.servers))
    )
    await asyncio.wait([applying, exiting], timeout=TIMEOUT_SECONDS, return_when=asyncio.FIRST_COMPLETED)

    for server in harness.servers:
        if not server.alive:
            return f"the server exited, and its last line was {server.output.splitlines()[-1][:200]!r}"
    if not applying.done():
        return f"it had not ended after {TIMEOUT_SECONDS} s"
    error = applying.exception()
    return None if error is None else f"{type(error).__name__}: {str(error)[:200]}"
