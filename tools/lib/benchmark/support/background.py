"""Runs work on a thread while a measurement goes on."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event


@contextmanager
def in_thread(work: Callable[[Event], None]) -> Iterator[None]:
    """Run `work` on a thread.

    When the block ends, set the event that `work` was given, and wait for `work` to return, and raise its error if it
    failed.
    """
    done = Event()
    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work, done)
        try:
            yield
        finally:
            done.set()
        working.result()
