"""Makes `asyncio.wait_for` work in a workflow on Python 3.11 as it does on later versions.

On 3.11 it runs its awaitable in a task of its own, and later versions run it in the caller's task. That changes the
order of the steps and their idempotency keys, so a history would not replay once its workers had a newer Python.
"""

import asyncio
import inspect
import sys
from collections.abc import Awaitable
from types import FunctionType
from typing import Any

from perdure._workflow.event_loop.futures import NumberingLoop

# A tracer may have replaced the name in the package with a wrapper.
_function = inspect.unwrap(asyncio.tasks.wait_for)
_is_unchanged = _function.__code__.co_filename == asyncio.sleep.__code__.co_filename
_asyncio_wait_for = FunctionType(_function.__code__, vars(asyncio.tasks)) if _is_unchanged else _function


async def _wait_in_this_task(awaitable: Awaitable[Any], seconds: float | None) -> Any:
    async with asyncio.timeout(seconds):
        return await awaitable


def _choose(awaitable: Awaitable[Any], seconds: float | None) -> Any:
    loop = asyncio.get_running_loop()
    is_in_workflow = isinstance(loop, NumberingLoop) and loop.workflow_instance.rules > 1
    # All versions treat a timeout that has already passed alike.
    has_passed = seconds is not None and seconds <= 0
    return (_wait_in_this_task if is_in_workflow and not has_passed else _asyncio_wait_for)(
        awaitable, seconds
    )


async def wait_for(fut: Awaitable[Any], timeout: float | None, *, _choose: Any = _choose) -> Any:
    return await _choose(fut, timeout)


def install() -> None:
    """Replace the function's code and not its name, since a module may already have imported the function."""
    if sys.version_info < (3, 12) and _is_unchanged:
        _function.__kwdefaults__, _function.__code__ = wait_for.__kwdefaults__, wait_for.__code__
