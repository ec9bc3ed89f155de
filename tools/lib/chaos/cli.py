"""The command line of `tools/chaos`."""

import argparse
import asyncio
import secrets
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from lib.chaos import checks, experiment, faults, summary
from lib.chaos.deployment import LEASE_SECONDS, Deployment
from lib.nginx import nginx_program
from lib.postgres import postgres_programs
from lib.processes import interruptible


def main() -> None:
    arguments = _parse_arguments()

    # asyncio.run turns SIGINT into a cancellation only if Python's default handler is installed. SIGTERM and SIGHUP
    # are raised again as SIGINT below, so they end the experiment in the same way.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    # The proxies are threads of this process. With Python's default, each message could wait 5 ms for the GIL.
    sys.setswitchinterval(0.0005)

    with interruptible(on_ending=lambda *_: signal.raise_signal(signal.SIGINT)):
        outcome = _run_experiment(arguments)

    violations = checks.violations(outcome.evidence)
    violations[f"every kind of fault hit {arguments.least_hits} or more times"] = (
        outcome.injector.shortfalls()
    )
    missing = arguments.runs - outcome.evidence.offered
    violations["every run was offered in time"] = [f"{missing:,} were not"] if missing > 0 else []
    summary.show(outcome, violations)
    if any(violations.values()):
        sys.exit(f"\nFailed, with --seed {arguments.seed}.")


def _run_experiment(arguments: argparse.Namespace) -> experiment.Experiment:
    with ExitStack() as stack:
        folder = arguments.keep or Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="perdure-chaos-"))
        )
        folder.mkdir(parents=True, exist_ok=True)
        deployment = Deployment(
            arguments.db, folder.resolve(), stack, nginx=arguments.nginx, loses_data=arguments.lose_data
        )

        print(
            f"{arguments.runs:,} runs on {arguments.db}, with --seed {arguments.seed}. "
            f"Servers: {len(deployment.servers)}, with leases of {LEASE_SECONDS} s. "
            f"Workers: {len(deployment.workers)}.",
            flush=True,
        )
        if deployment.database is None:
            print(faults.FULL_DISK, flush=True)
        return asyncio.run(experiment.run(deployment, arguments.runs, arguments.least_hits, arguments.seed))


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tools/chaos",
        description="Kill, freeze and cut off real servers, workers and a database under load, on loopback, "
        "and then check Perdure's promises. A full run takes about five minutes if the machine keeps up.",
        epilog="A short one: tools/chaos --runs 500 --least-hits 2",
    )
    parser.add_argument("--db", choices=["postgresql", "sqlite"], default="postgresql")
    parser.add_argument(
        "--nginx", action="store_true", help="make every call through nginx, and kill and reload that too"
    )
    parser.add_argument(
        "--lose-data",
        action="store_true",
        help="also restore backups, and promote a standby that was behind, while the workers go on",
    )
    parser.add_argument(
        "--runs", type=_positive, default=10_000, help="how many to start, at least (default 10,000)"
    )
    parser.add_argument(
        "--least-hits",
        type=_positive,
        default=20,
        help="how often each kind of fault must hit work in flight, which sets the length (default 20)",
    )
    parser.add_argument(
        "--seed",
        type=int,
        default=secrets.randbelow(10**6),
        help="for the choice of faults; the processes' timing still varies (default random)",
    )
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="a new folder for the ledger and the logs"
    )

    arguments = parser.parse_args()
    if arguments.keep and arguments.keep.exists():
        parser.error(f"--keep: {arguments.keep} exists already")
    if arguments.db == "postgresql" and postgres_programs() is None:
        parser.error("PostgreSQL's server programs are not installed; try --db sqlite")
    if arguments.nginx and nginx_program() is None:
        parser.error("--nginx: nginx is not installed")
    if arguments.db == "sqlite" and sys.platform != "linux":
        parser.error("the full disk of --db sqlite takes Linux's prlimit")
    return arguments


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)
