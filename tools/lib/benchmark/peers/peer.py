"""What the benchmark needs from another engine."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lib.benchmark.workload import Speed
from lib.environment import ROOT
from lib.processes import Process

_SPARE_SECONDS = 240


class Measurement(NamedTuple):
    speed: Speed
    grown_bytes: int | None


# A function that starts an engine on empty storage, puts it under load for the given seconds with runs of the given
# number of steps, and stops it.
Contender = Callable[[float, int], Measurement]


@dataclass(frozen=True)
class Peer:
    """Another engine. `modes` maps the name of each way of using the engine to a function that measures it.

    The description is printed beside the figures, and gives the versions and any setting that was changed.
    """

    description: str
    modes: Mapping[str, Contender]


class PeerUnavailable(Exception):
    """This machine lacks something that the peer needs. The benchmark says so, and goes on without it."""


def start_module(home: Path, module: str, *arguments: object) -> Process:
    """Start a Python module in the peer's own virtual environment, `home`."""
    return Process(home / "bin" / "python", "-m", module, *arguments, cwd=ROOT / "tools")


def run_client(
    home: Path, module: str, seconds: float, engine: Sequence[Process], **options: object
) -> Speed:
    """Run a client module in the peer's environment, and return its speed.

    The module must call `client.main(drive)`.
    """
    arguments = {"seconds": seconds, "pids": [each.pid for each in engine], **options}

    with start_module(home, module, json.dumps(arguments)) as client:
        if client.wait(2 * seconds + _SPARE_SECONDS):
            raise RuntimeError("\n".join([f"{module} failed:", *(each.output for each in (*engine, client))]))
        return Speed(**json.loads(client.output.splitlines()[-1]))
