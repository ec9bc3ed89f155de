"""Checks, when a worker starts, that this Python's asyncio has the private behaviour on which workflows rely."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from perdure._definitions.handler import Handler
from perdure._shared.errors import PerdureError
from perdure._workflow.instance import WorkflowInstance
from perdure.v1 import workflow_pb2 as wire

# The number of steps in each check. With this many, the right order does not come about by chance.
_COUNT = 16


def _steps() -> list[Awaitable[Any]]:
    return [_STEP(number) for number in range(_COUNT)]


async def _as_completed() -> None:
    async def later(step: Awaitable[Any]) -> None:
        await step

    await next(iter(asyncio.as_completed([later(step) for step in _steps()])))


async def _wait_over_gather() -> None:
    steps = {asyncio.gather(asyncio.sleep(0)): step for step in _steps()}
    done, _ = await asyncio.wait(steps)
    # A set's order follows the hashes, so the hashes must be the numbers that the loop gave out.
    await asyncio.gather(*(steps[each] for each in sorted(done, key=hash)))


async def _shield() -> None:
    await asyncio.gather(*map(asyncio.shield, _steps()))


async def _finally() -> None:
    try:
        await asyncio.sleep(0)
    finally:
        await asyncio.gather(*_steps())


_STEP: Handler[Any, Any] = Handler(lambda number: number, name="step")
# Maps each check's name to a workflow that must start its steps in order, and to a further test of its instance.
_CHECKS: dict[str, tuple[Callable[[], Any], Callable[[WorkflowInstance], bool]]] = {
    "the order of asyncio.as_completed": (_as_completed, lambda _: True),
    "the order of asyncio.wait": (_wait_over_gather, lambda _: True),
    "asyncio.shield": (_shield, lambda instance: len(instance.state.output.shielded) == _COUNT),
    "finally blocks": (
        _finally,
        lambda instance: all(each.new.cleanup for each in instance.state.pending_steps),
    ),
}


@cache
def check_this_python() -> None:
    """Raise `PerdureError` if workflows could not be trusted to replay here."""
    # The caller may be running an event loop, and a thread can run only one, so the checks get their own thread.
    with ThreadPoolExecutor(1) as thread:
        broken = [name for name, check in _CHECKS.items() if not thread.submit(_holds, *check).result()]
    if broken:
        raise PerdureError(
            f"workflows cannot run on Python {sys.version.split()[0]}: this release of Perdure cannot follow "
            f"{' or '.join(broken)} there; upgrade Perdure, or use an earlier Python"
        )


def _holds(code: Callable[[], Any], also: Callable[[WorkflowInstance], bool]) -> bool:
    instance = WorkflowInstance(Handler(code, is_workflow=True), "", None)
    try:
        instance.read(wire.HistoryRecord(entry={"number": 1, "started": {"rules": 2}}))
        inputs = [each.new.stage.input_json for each in instance.state.pending_steps]
        return inputs == list(map(str, range(_COUNT))) and also(instance)
    finally:
        instance.close()
