"""Measures the CPU and memory that idle processes use, and the peak memory of a process."""

import re
import time
from collections.abc import Mapping
from pathlib import Path

import psutil

from lib.benchmark.results import Samples
from lib.benchmark.settings import Settings
from lib.processes import Process

_SETTLING_SECONDS = 1

# CPU time is counted in ticks of about 10 ms, which is coarse for an idle process, so such a process is watched for
# this many times --seconds.
_WATCH_FACTOR = 3


def watch_seconds(settings: Settings) -> float:
    return settings.seconds * _WATCH_FACTOR


def watch(settings: Settings, children: Mapping[str, Process]) -> Samples:
    """Watch the processes for a while, and return the share of a core and the resident memory of each."""
    processes = {name: psutil.Process(child.pid) for name, child in children.items()}
    time.sleep(_SETTLING_SECONDS)

    # Each call of cpu_percent reports on the time since the previous call, so these calls only start the
    # measurement.
    for process in processes.values():
        process.cpu_percent()
    time.sleep(watch_seconds(settings))

    samples = {}
    for name, process in processes.items():
        if not children[name].alive:
            raise RuntimeError(f"the {name} ended while it was watched")
        samples[name, "percent_of_a_core"] = process.cpu_percent()
        samples[name, "resident_mib"] = process.memory_info().rss / 2**20
    return samples


def peak_mib(child: Process) -> float:
    """Return the process's peak resident memory. Only Linux records a peak, so elsewhere return the present size."""
    if not psutil.LINUX:
        return psutil.Process(child.pid).memory_info().rss / 2**20

    [kib] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())
    return int(kib) / 2**10


def notes(settings: Settings) -> list[str]:
    return ["PostgreSQL's own processes are not counted."] if settings.postgres else []
