"""Runs work that must continue even if the call that is waiting for it is cancelled."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

Outcome = TypeVar("Outcome")


def detached(work: Awaitable[Outcome]) -> asyncio.Future[Outcome]:
    """Start the work, and return a future to await through `asyncio.shield`.

    If the work fails and nobody awaits the future, asyncio's "exception was never retrieved" is not logged.
    """
    future = asyncio.ensure_future(work)
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future
