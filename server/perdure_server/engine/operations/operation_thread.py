"""Runs the slow phases of large operations, deciding and encoding, outside the commit loop's thread."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

# The interpreter's thread switch interval while an operation is being decided. The commit loop releases the GIL for
# every row that it reads, and with Python's default it would wait 5 ms each time to get the GIL back.
_SWITCH_SECONDS = 0.0001


class OperationThread:
    def __init__(self, when_done: Callable[[], None]) -> None:
        self._when_done = when_done

    def submit(self, function: Callable[[], Any]) -> "Future[Any]":
        """Call the function on a new daemon thread. The engine has only one such call in progress at a time."""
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
