"""The command line of `tools/bench`, and the list of scenarios."""

import argparse
import math
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from lib.benchmark import chart, report
from lib.benchmark.results import Result
from lib.benchmark.scenarios import (
    blobs,
    dashboard,
    encryption,
    entities,
    entity_growth,
    environment,
    gather,
    guarded,
    handler_costs,
    history,
    idle,
    interfaces,
    languages,
    large,
    overload,
    processes,
    servers,
    signals,
    startup,
    steps,
    stored,
    streams,
    suspended,
    timers,
    waiting,
    workers,
)
from lib.benchmark.scenarios.bystander import scenario as bystander
from lib.benchmark.scenarios.bystander.loads import LOADS
from lib.benchmark.settings import Settings
from lib.postgres import postgres_programs, throwaway_postgres
from lib.processes import interruptible

SCENARIOS: dict[str, Callable[[Settings], Result]] = {
    "steps": steps.run,
    "interfaces": interfaces.run,
    "entities": entities.run,
    "entity-growth": entity_growth.run,
    "streams": streams.run,
    "servers": servers.run,
    "idle": idle.run,
    "signal": signals.run,
    "waiting": waiting.run,
    "timers": timers.run,
    "environment": environment.run,
    "history": history.run,
    "gather": gather.run,
    "suspended": suspended.run,
    "stored": stored.run,
    "large": large.run,
    "bystander": bystander.run,
    "workers": workers.run,
    "handlers": handler_costs.run,
    "processes": processes.run,
    "overload": overload.run,
    "startup": startup.run,
    "guarded": guarded.run,
    "encryption": encryption.run,
    "blobs": blobs.run,
    "dashboard": dashboard.run,
    "languages": languages.run,
}


def main() -> None:
    arguments = _parse_arguments()
    with interruptible():
        _run(arguments)


def _run(arguments: argparse.Namespace) -> None:
    with throwaway_postgres() if arguments.db == "postgresql" else nullcontext() as postgres:
        settings = Settings(
            db=arguments.db,
            postgres=postgres,
            repeats=arguments.repeats,
            seconds=arguments.seconds,
            scale=arguments.scale,
            with_peers=not arguments.no_peers,
            loads=arguments.load or (),
            only_size=arguments.size,
        )
        if not arguments.json:
            print(report.heading(settings), flush=True)

        results = {}
        for name in arguments.scenarios or SCENARIOS:
            results[name] = SCENARIOS[name](settings)
            if not arguments.json:
                print(report.table(name, results[name]), flush=True)
            if arguments.chart and name == "steps":
                arguments.chart.write_text(chart.svg(results[name]))

        if arguments.json:
            print(report.as_json(settings, results))


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tools/bench",
        description="Measure Perdure on loopback, with client, server and worker in three processes.",
        epilog="Every engine keeps its data under TMPDIR, so point that at the disk to be measured.",
    )
    add = parser.add_argument
    add("scenarios", nargs="*", metavar="SCENARIO", help=f"{', '.join(SCENARIOS)} (default: all)")
    add(
        "--db", choices=["sqlite", "postgresql"], help="default: both for steps and bystander, or else sqlite"
    )
    add("--repeats", type=int, default=3, metavar="N", help="rounds of each scenario (default: %(default)s)")
    add("--seconds", type=float, default=4, metavar="S", help="length of a load (default: %(default)s)")
    add("--scale", type=float, default=1, metavar="F", help="multiplies every size (default: %(default)s)")
    add("--load", nargs="+", choices=LOADS, metavar="NAME", help=f"of bystander: {', '.join(LOADS)}")
    add("--size", choices=bystander.SIZES, help="of bystander's loads (default: both)")
    add("--no-peers", action="store_true", help="neither install nor run other engines")
    add("--json", action="store_true", help="print one JSON document, with every sample")
    add("--chart", type=Path, metavar="FILE", help="draw the result of steps as an SVG")
    arguments = parser.parse_args()

    if unknown := [name for name in arguments.scenarios if name not in SCENARIOS]:
        parser.error(f"no scenario is named {unknown[0]!r}: choose from {', '.join(SCENARIOS)}")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not 0 < arguments.seconds < math.inf:
        parser.error("--seconds must be a finite number above 0")
    if not 0 < arguments.scale <= 1:
        parser.error("--scale must be above 0 and at most 1: some full sizes are the engine's limits")
    if (arguments.load or arguments.size) and arguments.scenarios != ["bystander"]:
        parser.error("--load and --size belong to one scenario: write tools/bench bystander --load NAME")
    if arguments.chart and "steps" not in (arguments.scenarios or SCENARIOS):
        parser.error("--chart draws the steps scenario, which was not named")
    if arguments.chart and (arguments.chart.is_dir() or not arguments.chart.parent.is_dir()):
        parser.error(f"--chart needs a file in a folder that exists, not {arguments.chart}")
    if arguments.db == "postgresql" and postgres_programs() is None:
        parser.error("--db postgresql needs PostgreSQL's server programs, and initdb was not found")
    return arguments
