"""Holds an async context manager open on a thread of its own, for code that has no loop to spare."""

import asyncio
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")


@contextmanager
def in_background(name: str, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
    entered: Future[T] = Future()
    holder: Future[Any] = Future()
    leave: Future[None] = Future()
    left: Future[None] = Future()

    async def hold() -> None:
        try:
            holder.set_result(asyncio.current_task())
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
        try:
            left.result()
        except KeyboardInterrupt:
            # Cancelling the exit is how async code is told to hurry, as `asyncio.run` does on Ctrl-C.
            with suppress(RuntimeError):  # The loop has closed.
                holder.result().get_loop().call_soon_threadsafe(holder.result().cancel)
            left.exception()
            raise
