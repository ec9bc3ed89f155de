"""The CPU time that an engine has used. Peers import this too, so each has psutil among its pins."""

import time
from collections.abc import Iterable
from contextlib import suppress

import psutil


def cpu_seconds(pids: Iterable[int]) -> float:
    """Of this process alone, and of those processes with all that they have started."""
    return time.process_time() + cpu_seconds_of(pids)


def cpu_seconds_of(pids: Iterable[int]) -> float:
    total = 0.0
    for root in map(psutil.Process, pids):
        for process in (root, *root.children(recursive=True)):
            # The time of one that has ended passes to its parent.
            with suppress(psutil.NoSuchProcess):
                times = process.cpu_times()
                total += times.user + times.system + times.children_user + times.children_system
    return total
