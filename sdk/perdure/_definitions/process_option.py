"""What `process=True` asks of a handler when it is defined, and the default that it gives to `slots`."""

import os
from collections.abc import Callable
from typing import Any

from perdure._util import callables


def check(name: str, fn: Callable[..., Any], is_workflow: bool) -> None:
    if is_workflow:
        raise TypeError(f"workflow {name!r} can't have process=True; give that to the handlers that it calls")
    if callables.is_async(fn):
        raise TypeError(f"handler {name!r} is async, so it can't have process=True; make it a plain def")


def default_slots() -> int:
    """Return the number of CPUs on which this process may run."""
    allowed = getattr(os, "sched_getaffinity", None)
    return len(allowed(0)) if allowed else os.cpu_count() or 1
