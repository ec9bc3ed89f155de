"""Measures the CPU time that an engine has used.

The other engines' clients import this module too, so psutil must be in each requirements file in peers/.
"""

import time
from collections.abc import Iterable
from contextlib import suppress

import psutil


def cpu_seconds(pids: Iterable[int]) -> float:
    """Return the CPU time of this process, without its children, plus that of `pids` and all their descendants."""
    return time.process_time() + cpu_seconds_of(pids)


def cpu_seconds_of(pids: Iterable[int]) -> float:
    total = 0.0
    for root in map(psutil.Process, pids):
        for process in (root, *root.children(recursive=True)):
            # A process that has just ended can be skipped, since its time is added to its parent's.
            with suppress(psutil.NoSuchProcess):
                times = process.cpu_times()
                total += times.user + times.system + times.children_user + times.children_system
    return total
