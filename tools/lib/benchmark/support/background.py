"""Work that goes on beside a measurement."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event


@contextmanager
def in_thread(work: Callable[[Event], None]) -> Iterator[None]:
    """Run `work` on a thread. Its event is set when the block ends, and what it raised is raised then."""
    done = Event()
    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work, done)
        try:
            yield
        finally:
            done.set()
        working.result()
