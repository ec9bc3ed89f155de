"""Makes `asyncio.as_completed` start its coroutines in a repeatable order.

`as_completed` puts the coroutines in a set, so it makes their tasks in order of memory address. A coroutine's
hash can't be changed. So the loop gets a sort key here for each such task, and reorders the tasks before they
run.
"""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from types import FrameType
from typing import Any

from perdure._payloads.codec import PLAIN
from perdure._shared.errors import InvalidRequest

# The asyncio function that makes the tasks (its name changed in Python 3.13), and the index of its argument
# that contains the coroutines.
_ARGUMENT_IN = {"as_completed": 0, "_AsCompletedIterator.__init__": 1}
_FRAMES_BETWEEN = 4
_DEPTH = 4


class AsCompletedOrder:
    def __init__(self) -> None:
        self._listed: Any = None
        self._index: dict[int, int] = {}

    def key(self, coroutine: Any, caller: FrameType | None) -> tuple[int, str] | None:
        """Return the coroutine's sort key if `as_completed` is making its task, and otherwise None."""
        for _ in range(_FRAMES_BETWEEN):
            if caller is None or caller.f_globals is not vars(asyncio.tasks):
                return None
            if (index := _ARGUMENT_IN.get(caller.f_code.co_qualname)) is not None:
                return self._key(coroutine, caller.f_locals[caller.f_code.co_varnames[index]])
            caller = caller.f_back
        return None

    def _key(self, coroutine: Any, given: Any) -> tuple[int, str]:
        if isinstance(given, Collection) and not isinstance(given, set | frozenset):
            if given is not self._listed or id(coroutine) not in self._index:
                self._listed, self._index = given, {id(each): index for index, each in enumerate(given)}
            return self._index[id(coroutine)], ""

        # The argument was an iterator, which is used up by now, or a set, which has no order. So sort by each
        # coroutine's code and arguments. Coroutines that are equal in both may go in any order.
        return 0, _describe(coroutine, _DEPTH)


def _describe(value: Any, depth: int) -> str:
    """Return text that tells values apart, and does not depend on their memory addresses."""
    if (number := getattr(value, "call_number", None)) is not None:
        return f"{number:012}"

    frame = getattr(value, "cr_frame", None)
    with suppress(InvalidRequest):
        return PLAIN.encode(value, "an argument")

    members = frame.f_locals if frame is not None else getattr(value, "__dict__", {})
    name: str = getattr(value, "__qualname__", type(value).__name__)
    if depth == 0 or callable(value):
        return name
    return name + repr([_describe(each, depth - 1) for key, each in members.items() if key != "self"])
