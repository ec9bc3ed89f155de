"""Makes a failing `asyncio.TaskGroup` treat a workflow's task alike on every version of Python.

Otherwise a history would not replay once its workers had a newer Python. The group has no hooks, so the task
recognises the group's calls by their frames.
"""

import asyncio
from types import FrameType
from typing import Any


def calling_group(caller: FrameType) -> Any:
    """Return the group whose method runs in this frame, or None."""
    return caller.f_locals.get("self") if caller.f_globals is vars(asyncio.taskgroups) else None


def drops_cancel(group: Any, task: "asyncio.Task[Any]") -> bool:
    """Return True, and have the group forget its request, if it is cancelling a task that only waits for it to end.

    Such a cancel interrupts nothing. But before Python 3.13 the task counts it for ever, and an `asyncio.timeout`
    around the group then raises `CancelledError` in place of `TimeoutError`.
    """
    if group._parent_task is not task or not group._exiting:
        return False
    group._parent_cancel_requested = False
    return True
