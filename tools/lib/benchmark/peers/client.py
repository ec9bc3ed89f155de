"""Runs in a peer's environment: calls `drive` with the arguments from `peer.run_client`, and prints the speed."""

import asyncio
import json
import sys
from collections.abc import Callable, Coroutine
from dataclasses import asdict
from typing import Any

from lib.benchmark.workload import Speed


def main(drive: Callable[..., Speed | Coroutine[Any, Any, Speed]]) -> None:
    outcome = drive(**json.loads(sys.argv[1]))
    speed = outcome if isinstance(outcome, Speed) else asyncio.run(outcome)
    print(json.dumps(asdict(speed)))
