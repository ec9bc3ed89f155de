"""The command line of `tools/conformance`."""

import argparse
import inspect
import shutil
import sys
import textwrap
import time
from collections.abc import Callable

from lib.conformance.assertions import CheckFailed
from lib.conformance.checks import adding_stages, connections, leases, lifetime, results, run_data
from lib.conformance.harness import HarnessPool, NoWorker
from lib.processes import interruptible
from perdure import PerdureError

Check = Callable[[HarnessPool], None]

CHECKS: dict[str, Check] = {
    name.replace("_", "-"): function
    for module in (results, run_data, adding_stages, leases, lifetime, connections)
    for name, function in vars(module).items()
    if inspect.isfunction(function) and function.__module__ == module.__name__ and not name.startswith("_")
}
_OUTPUT_SHOWN = 2_000
_NAME_WIDTH = max(map(len, CHECKS)) + 2


def main() -> None:
    arguments = _parse_arguments()
    if arguments.list:
        print("\n".join(f"{name:<{_NAME_WIDTH}}{check.__doc__}" for name, check in CHECKS.items()))
        return

    try:
        with interruptible(), HarnessPool(arguments.command) as pool:
            failed = [name for name in arguments.only if not _passes(name, pool)]
    except NoWorker as error:
        sys.exit(str(error))

    if failed:
        sys.exit(f"\n{len(failed)} of {len(arguments.only)} checks failed: {','.join(failed)}")
    print(f"\nAll {len(arguments.only)} checks passed.")


def _passes(name: str, pool: HarnessPool) -> bool:
    began, problem = time.monotonic(), ""
    try:
        CHECKS[name](pool)
    except (CheckFailed, PerdureError, TimeoutError) as error:
        output = pool.worker_output()[-_OUTPUT_SHOWN:].strip()
        problem = f"{error}\nThe worker printed:\n{output}" if output else str(error)

    verdict, seconds = "FAIL" if problem else "ok", time.monotonic() - began
    print(f"{verdict:<6}{name:<{_NAME_WIDTH}}{seconds:4.1f} s  {CHECKS[name].__doc__}")
    print(textwrap.indent(problem, " " * 6), end="\n" if problem else "", flush=True)
    pool.clean_up(discard_shared=bool(problem))
    return not problem


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tools/conformance",
        description="Check a worker program that serves the handlers of docs/conformance.md.",
    )
    parser.add_argument("--list", action="store_true", help="print the checks, and run none")
    parser.add_argument("--only", metavar="A,B", help="run just these checks")
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the program and its arguments"
    )
    arguments = parser.parse_args()

    arguments.only = arguments.only.split(",") if arguments.only else list(CHECKS)
    if unknown := [name for name in arguments.only if name not in CHECKS]:
        parser.error(f"no check is named {unknown[0]!r}; see --list")
    if not arguments.list and not arguments.command:
        parser.error("give the command that starts the worker")
    if arguments.command and shutil.which(arguments.command[0]) is None:
        parser.error(
            f"{arguments.command[0]!r} is not a program; give it and its arguments as separate words"
        )
    return arguments
