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


# Starts an engine on empty storage, loads it for so many seconds, and stops it.
Contender = Callable[[float], Measurement]


@dataclass(frozen=True)
class Peer:
    """The description is printed beside the figures: it gives versions, and any setting that was changed."""

    description: str
    modes: Mapping[str, Contender]


class PeerUnavailable(Exception):
    """This machine lacks something that the peer needs. The benchmark says so, and goes on without it."""


def start_module(home: Path, module: str, *arguments: object) -> Process:
    """In the peer's own environment."""
    return Process(home / "bin" / "python", "-m", module, *arguments, cwd=ROOT / "tools")


def run_client(
    home: Path, module: str, seconds: float, engine: Sequence[Process], **options: object
) -> Speed:
    """Call the `drive` of a module that ends with `client.main(drive)`."""
    arguments = {"seconds": seconds, "pids": [each.pid for each in engine], **options}

    with start_module(home, module, json.dumps(arguments)) as client:
        if client.wait(2 * seconds + _SPARE_SECONDS):
            raise RuntimeError("\n".join([f"{module} failed:", *(each.output for each in (*engine, client))]))
        return Speed(**json.loads(client.output.splitlines()[-1]))
