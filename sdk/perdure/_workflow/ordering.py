"""`asyncio.as_completed` puts its coroutines in a set, and makes their tasks in order of address.

A coroutine's hash can't be changed, so the loop asks here for the order that they should have had.
"""

import asyncio
from types import FrameType
from typing import Any

from perdure._codec import PLAIN
from perdure._errors import InvalidRequest

# Where the tasks are made, before Python 3.13 and since, and what the argument is called there.
_ARGUMENT_IN = {"as_completed": "fs", "_AsCompletedIterator.__init__": "aws"}
_FRAMES_BETWEEN = 4


class AsCompletedOrder:
    def __init__(self) -> None:
        self._listed: Any = None
        self._index: dict[int, int] = {}

    def key(self, coroutine: Any, caller: FrameType | None) -> tuple[int, str] | None:
        """What to sort by, if it is `as_completed` that is making a task of this coroutine."""
        for _ in range(_FRAMES_BETWEEN):
            if caller is None or caller.f_globals is not vars(asyncio.tasks):
                return None
            if argument := _ARGUMENT_IN.get(caller.f_code.co_qualname):
                return self._key(coroutine, caller.f_locals[argument])
            caller = caller.f_back
        return None

    def _key(self, coroutine: Any, given: Any) -> tuple[int, str]:
        if isinstance(given, list | tuple):
            if given is not self._listed or id(coroutine) not in self._index:
                self._listed, self._index = given, {id(each): index for index, each in enumerate(given)}
            return self._index[id(coroutine)], ""

        # An iterator is used up by now. Coroutines that have the same code and arguments may go in any order.
        arguments = getattr(getattr(coroutine, "cr_frame", None), "f_locals", {})
        if isinstance(number := arguments.get("_call_number"), int):
            return number, ""
        return 0, repr([getattr(coroutine, "__qualname__", ""), *map(_describe, arguments.values())])


def _describe(value: Any) -> str:
    try:
        return PLAIN.encode(value, "an argument")
    except InvalidRequest:
        return getattr(value, "__qualname__", type(value).__name__)
