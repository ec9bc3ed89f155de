"""The thread on which large operations are decided."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

# The commit loop gives up the GIL at every row that it reads. With Python's own interval of 5 ms, it would then
# wait that long for each row while this thread is at work.
_SWITCH_SECONDS = 0.0001


class OperationThread:
    def __init__(self, when_done: Callable[[], None]) -> None:
        self._when_done = when_done

    def submit(self, function: Callable[[], Any]) -> "Future[Any]":
        """Call the function on a new thread, which holds up no exit. The engine has one call going at a time."""
        future: Future[Any] = Future()
        threading.Thread(
            target=self._call, args=[function, future], name="perdure-operation", daemon=True
        ).start()
        return future

    def _call(self, function: Callable[[], Any], future: "Future[Any]") -> None:
        usual = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            settle = partial(future.set_result, function())
        except Exception as error:
            settle = partial(future.set_exception, error)
        sys.setswitchinterval(usual)
        settle()
        self._when_done()
