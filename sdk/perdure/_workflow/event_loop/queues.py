"""Keeps track of the `asyncio.Queue`s that workflow code makes, since continue-as-new would lose their items."""

import asyncio
import functools
import gc
import sys
from typing import Any
from weakref import WeakKeyDictionary


class Queues:
    def __init__(self) -> None:
        _report_new_queues()
        self._places: WeakKeyDictionary[asyncio.Queue[Any], str] = WeakKeyDictionary()

    def add(self, queue: "asyncio.Queue[Any]", place: str) -> None:
        self._places[queue] = place

    def leftover(self) -> str | None:
        """Describe the items of the first queue that has any, among those that the code can still reach."""
        if self._first_leftover() is None:
            return None
        # Collect garbage first, so that whether an unreachable queue counts does not depend on when the collector
        # ran.
        gc.collect()
        return self._first_leftover()

    def _first_leftover(self) -> str | None:
        for queue, place in self._places.items():
            if count := queue.qsize():
                return f"{count} item{'s' * (count > 1)} in the asyncio.Queue that it made at {place}"
        return None


@functools.cache
def _report_new_queues() -> None:
    """Wrap the constructor of `asyncio.Queue`, since a queue does not call its loop until a task has to wait on it."""
    construct = asyncio.Queue.__init__

    @functools.wraps(construct)
    def reporting(queue: "asyncio.Queue[Any]", *args: Any, **kwargs: Any) -> None:
        construct(queue, *args, **kwargs)
        queues = getattr(asyncio._get_running_loop(), "queues", None)
        if isinstance(queues, Queues):
            caller = sys._getframe(1)
            # `asyncio.as_completed` has a queue of its own, which the code cannot empty.
            if not caller.f_globals.get("__name__", "").startswith("asyncio."):
                queues.add(queue, f"{caller.f_code.co_filename}, line {caller.f_lineno}")

    asyncio.Queue.__init__ = reporting  # type: ignore[method-assign, assignment]
