"""Decides what happens when workflow code calls a watched function."""

import gc
import sys
import threading
from contextvars import ContextVar
from types import FrameType
from typing import Any

from perdure._definitions.handler import Handler
from perdure._shared.errors import HistoryMismatch
from perdure._workflow.determinism import stack, watched
from perdure._workflow.determinism.watched import Hazard

# Code that goes on reading the clock is probably waiting for it in a loop.
_CALLS_BEFORE_STOP = 1_000
_LIBRARY_ADVICE = (
    " If you cannot change the library, use it in an @app.handler. To retry a step, give it a Retry."
)

_unchecked_blocks: ContextVar[tuple["Unchecked", ...]] = ContextVar("perdure.unchecked", default=())


class Unchecked:
    """A block in which nothing is checked. It covers the tasks that are started inside it, until it ends."""

    _is_open = False

    def __enter__(self) -> None:
        self._is_open = True
        _unchecked_blocks.set((*(block for block in _unchecked_blocks.get() if block._is_open), self))

    def __exit__(self, *_: object) -> None:
        self._is_open = False


class _Stopped(BaseException):
    """Raised in place of a side effect. The workflow stalls whether or not its code catches this."""


class Guard:
    """Watches one execution's code, which runs inside `with guard:`.

    A side effect is stopped before it happens. So is the user's own reading of the clock or a random number,
    which a cache could otherwise keep for the next try. A library's is only noted, and the code goes on,
    because a library does not expect an error there and might leave shared state half changed.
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
        # It does not stay, because Python would drop a KeyboardInterrupt that arrived while it ran.
        gc.callbacks.remove(_note_collection)

    def raise_violation(self) -> None:
        """Raise `HistoryMismatch` if the code has made a call that it must not."""
        if self._violation is not None:
            raise HistoryMismatch(self._violation)

    def check(self, function: str, hazard: Hazard) -> None:
        """Called before a watched function runs on this guard's thread."""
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

        # The code may have imported a library in this turn, and libraries tend to read the clock before they act.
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
        """Keep the first mistake, unless its line goes on to a side effect, as an HTTP client reads the clock first."""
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
        hazard = watched.refine(hazard, stack.packages(inside))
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
    """What the garbage collector runs in the middle of workflow code is not that code's doing."""
    if (guard := _thread.guard) is not None:
        guard._is_collecting = phase == "start"


_thread = _Thread()
_watcher = watched.Watcher(_thread)
