"""Decides what happens when workflow code calls a watched function."""

import gc
import sys
import threading
from contextvars import ContextVar
from types import FrameType
from typing import Any

from perdure._definitions.handler import Handler
from perdure._shared.errors import HistoryMismatch
from perdure._workflow.determinism import interception, stack
from perdure._workflow.determinism.interception import Hazard

# A library's read of the clock or of a random number is normally recorded but allowed. After this many such
# calls it is stopped, because it is probably waiting for the clock in a loop.
_CALLS_BEFORE_STOP = 1_000
_LIBRARY_ADVICE = (
    " If you cannot change the library, use it in an @app.handler. To retry a step, give it a Retry."
)

_unchecked_blocks: ContextVar[tuple["Unchecked", ...]] = ContextVar("perdure.unchecked", default=())


class Unchecked:
    """The block of `workflow.unchecked()`. It also covers the tasks that are started inside it, until it ends."""

    _is_open = False

    def __enter__(self) -> None:
        self._is_open = True
        _unchecked_blocks.set((*(block for block in _unchecked_blocks.get() if block._is_open), self))

    def __exit__(self, *_: object) -> None:
        self._is_open = False


class _Stopped(BaseException):
    """Raised in place of a forbidden call. The workflow stalls whether or not its code catches this."""


class Guard:
    """Watches the code of one workflow instance, which runs inside `with guard:`.

    A side effect is stopped before it happens. So is the user's own code when it reads the clock or draws a random
    number, since a cache could otherwise keep that value for the next turn. When a library reads such a value, the
    violation is recorded but the call goes ahead. A library does not expect an error there, and might leave shared
    state half changed.
    """

    def __init__(self, handler: Handler[Any, Any]) -> None:
        self.is_on = True
        self._handler = handler
        self._violation: str | None = None
        self._violation_place = ""
        self._has_stopped_effect = False
        self._calls = 0
        self._entry: FrameType | None = None
        self._is_collecting = False

    def __enter__(self) -> None:
        _watcher.install()
        self._entry = sys._getframe(1)
        self._outer, _thread.guard = _thread.guard, self
        gc.callbacks.append(_note_collection)
        _watcher.redirects.begin()

    def __exit__(self, *_: object) -> None:
        _thread.guard, self._entry = self._outer, None
        _watcher.redirects.end()
        # The callback is not left installed, because Python would drop a KeyboardInterrupt that arrived while it ran.
        gc.callbacks.remove(_note_collection)

    def raise_violation(self) -> None:
        """Raise `HistoryMismatch` if the code has made a call that it must not."""
        if self._violation is not None:
            raise HistoryMismatch(self._violation)

    def check(self, function: str, hazard: Hazard) -> None:
        """Judge a call of a watched function on this guard's thread, before it runs. Raise `_Stopped` to prevent it."""
        if not self.is_on or self._is_collecting:
            return
        for block in _unchecked_blocks.get():
            if block._is_open:
                return
        if stack.is_exempt(stack.callers(sys._getframe(1), self._entry), is_effect=hazard.is_effect):
            return

        frames = list(stack.callers(sys._getframe(1), self._entry))
        if stack.is_in_collector_callback(frames):
            return

        # Start watching any library that the code has imported in this turn. Libraries tend to read the clock
        # before they do I/O, so doing it here usually catches their first side effect.
        _watcher.install()
        own = stack.own_frames(frames, getattr(self._handler.fn, "__module__", ""))
        inside = frames[: frames.index(own[0])] if own else []
        if hazard.spares_libraries:
            if not own or not stack.only_reads_environment(inside):
                return
            inside = []
        self._note(function, hazard, own, inside)
        self._calls += 1
        if hazard.is_effect or (own and not stack.has_library(inside)) or self._calls > _CALLS_BEFORE_STOP:
            raise _Stopped(self._violation)

    def _note(self, function: str, hazard: Hazard, own: list[FrameType], inside: list[FrameType]) -> None:
        """Record the violation's message.

        The first violation is kept, unless the same line of code goes on to cause a side effect.

        For example, an HTTP client reads the clock before it connects, and the network is the better thing to
        report.
        """
        place = stack.place(own[0]) if own else "a callback"
        if self._violation and (
            self._has_stopped_effect or not hazard.is_effect or place != self._violation_place
        ):
            return
        self._violation_place, self._has_stopped_effect = place, hazard.is_effect

        if inside and not inside[-1].f_code.co_filename.startswith("<string"):
            function = stack.function_name(inside[-1])
        if len(own) > 1:
            place += f" (reached from {stack.place(own[-1])})"
        hazard = interception.refine(hazard, stack.packages(inside))
        advice = hazard.advice
        if stack.has_library(inside) and not hazard.is_effect:
            advice += _LIBRARY_ADVICE
        self._violation = (
            f"workflow {self._handler.name!r} {hazard.what} at {place}, through {function}(). {advice} "
            "If the call is deliberate, put it inside `with workflow.unchecked():`."
        )


class _Thread(threading.local):
    guard: Guard | None = None


def _note_collection(phase: str, _details: dict[str, int]) -> None:
    """Suspend the checks during garbage collection, since the finalizers that it runs are not the workflow's code."""
    if (guard := _thread.guard) is not None:
        guard._is_collecting = phase == "start"


_thread = _Thread()
_watcher = interception.Watcher(_thread)
