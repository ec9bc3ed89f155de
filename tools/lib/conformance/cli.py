"""The command line of `tools/conformance`."""

import argparse
import inspect
import shutil
import sys
import textwrap
import time
from collections.abc import Callable
from typing import Literal

from lib.conformance.assertions import CheckFailed, CheckSkipped
from lib.conformance.checks import (
    adding_stages,
    blobs,
    clients,
    connections,
    keyed_runs,
    leases,
    lifetime,
    results,
    routing,
    run_data,
    streams,
)
from lib.conformance.harness import HarnessPool, NoWorker
from lib.processes import interruptible
from perdure import PerdureError

Check = Callable[[HarnessPool], None]
Verdict = Literal["ok", "FAIL", "skip"]

CHECKS: dict[str, Check] = {
    name.replace("_", "-"): function
    for module in (
        results,
        run_data,
        streams,
        blobs,
        adding_stages,
        routing,
        keyed_runs,
        leases,
        lifetime,
        connections,
        clients,
    )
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
        with interruptible(), HarnessPool(arguments.command, arguments.http) as pool:
            verdicts = [(name, _run_check(name, pool)) for name in arguments.only]
    except NoWorker as error:
        sys.exit(str(error))

    failed = [name for name, verdict in verdicts if verdict == "FAIL"]
    skipped = [name for name, verdict in verdicts if verdict == "skip"]
    if failed:
        sys.exit(f"\n{len(failed)} of {len(verdicts)} checks failed: {','.join(failed)}")
    if skipped:
        print(f"\nNo check failed. {len(skipped)} of {len(verdicts)} were skipped: {','.join(skipped)}")
    else:
        print(f"\nAll {len(verdicts)} checks passed.")


def _run_check(name: str, pool: HarnessPool) -> Verdict:
    verdict: Verdict = "ok"
    began, remark = time.monotonic(), ""
    try:
        CHECKS[name](pool)
    except CheckSkipped as reason:
        verdict, remark = "skip", str(reason)
    except (CheckFailed, PerdureError, TimeoutError) as error:
        output = pool.worker_output()[-_OUTPUT_SHOWN:].strip()
        verdict, remark = "FAIL", f"{error}\nThe worker printed:\n{output}" if output else str(error)

    print(f"{verdict:<6}{name:<{_NAME_WIDTH}}{time.monotonic() - began:4.1f} s  {CHECKS[name].__doc__}")
    print(textwrap.indent(remark, " " * 6), end="\n" if remark else "", flush=True)
    pool.clean_up(discard_shared=verdict == "FAIL")
    return verdict


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tools/conformance",
        description="Check a worker program that serves the handlers of docs/reference/conformance.md.",
    )
    parser.add_argument("--list", action="store_true", help="print the checks, and run none")
    parser.add_argument("--only", metavar="A,B", help="run just these checks")
    parser.add_argument(
        "--http", action="store_true", help="give the worker the server's HTTP port, not gRPC's"
    )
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
