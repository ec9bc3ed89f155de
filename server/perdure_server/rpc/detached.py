"""Work that goes on even if the caller that is waiting for it leaves."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

Outcome = TypeVar("Outcome")


def detached(work: Awaitable[Outcome]) -> asyncio.Future[Outcome]:
    """Start the work. Await it through `asyncio.shield`. If it fails with nobody waiting, nothing is logged."""
    future = asyncio.ensure_future(work)
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future
