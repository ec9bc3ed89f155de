"""The entry point of a peer's client, which runs in the peer's virtual environment.

`main` calls `drive` with the arguments that `peer.run_client` put on the command line, and prints the speed.
"""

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
