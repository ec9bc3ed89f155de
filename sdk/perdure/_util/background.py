"""Holds an async context manager open on a thread of its own, for code that has no loop to spare."""

import asyncio
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def in_background(name: str, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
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
