"""Keeps an async context manager open on a background thread, for callers that have no event loop to run it on."""

import asyncio
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def in_background(name: str, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
    """Enter `manager` on a new thread named "perdure-<name>", yield its value, and exit it after the block."""
    entered: Future[T] = Future()
    leave: Future[None] = Future()
    left: Future[None] = Future()

    async def hold() -> None:
        try:
            async with manager as value:
                entered.set_result(value)
                await asyncio.wrap_future(leave)
        except BaseException as error:
            (left if entered.done() else entered).set_exception(error)
        finally:
            if not left.done():
                left.set_result(None)

    threading.Thread(target=lambda: asyncio.run(hold()), name=f"perdure-{name}", daemon=True).start()
    try:
        yield entered.result()
    finally:
        leave.set_result(None)
        left.result()
