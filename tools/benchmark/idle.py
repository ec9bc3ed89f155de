"""Scenario: what a server and a worker cost while there is nothing to do."""

import time
from collections import defaultdict

import psutil

from benchmark.deployment import deploy
from benchmark.results import Figure, Result
from benchmark.settings import Settings

_SETTLING_SECONDS = 1

# CPU time is counted in ticks of about 10 ms, so a small share needs a longer look than a load does.
_WATCH_FACTOR = 3


def run(settings: Settings) -> Result:
    watch_seconds = settings.seconds * _WATCH_FACTOR
    samples: defaultdict[tuple[str, str], list[float]] = defaultdict(list)

    for _ in settings.rounds("idle"):
        with deploy(settings) as deployment:
            processes = {
                "server": psutil.Process(deployment.server.pid),
                "worker": psutil.Process(deployment.worker.pid),
            }
            time.sleep(_SETTLING_SECONDS)

            # Each call of cpu_percent reports on the time since the one before.
            for process in processes.values():
                process.cpu_percent()
            time.sleep(watch_seconds)

            for name, process in processes.items():
                samples[name, "percent_of_a_core"].append(process.cpu_percent())
                samples[name, "resident_mib"].append(process.memory_info().rss / 2**20)

            if not (deployment.server.alive and deployment.worker.alive):
                raise RuntimeError("the server or the worker ended while idle")

    return Result(
        f"a server on an empty database and one connected worker, watched for {watch_seconds:g} s",
        figures=[Figure(name, metric, values) for (name, metric), values in samples.items()],
        notes=["PostgreSQL's own processes are not counted."] if settings.postgres else [],
    )
