"""Warns of handlers that block the event loop, or that do not stop when they are asked to."""

import asyncio
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

from perdure._util.worker_log import log
from perdure._worker.attempt import Attempt
from perdure._worker.slots import Slots

_BLOCKED_SECONDS = 1
# How long a handler has to stop, once its token has fired, before it counts as stuck.
_GRACE_SECONDS = 2
_FRAMES_SHOWN = 30


class Watchdog:
    def __init__(
        self,
        slots: Slots,
        running: Mapping["asyncio.Task[None]", Attempt],
        on_stuck: Callable[[Attempt], None],
    ) -> None:
        self._on_stuck = on_stuck
        self._loop = asyncio.get_running_loop()
        self._slots = slots
        self._running = running
        # When a callback was last sent to the event loop, or None once the loop has run that callback.
        self._pinged_at: float | None = None
        self._known_to_block: set[str] = set()

    def check(self) -> None:
        """Look for blocking and stuck handlers.

        Call this several times a second, from a thread other than the loop's.
        """
        pinged_at = self._pinged_at
        if pinged_at is None:
            self._pinged_at = time.monotonic()
            self._loop.call_soon_threadsafe(setattr, self, "_pinged_at", None)
        else:
            self._warn_of_blocking(pinged_at)

        for attempt in self._slots.attempts():
            # While the loop is blocked, an async handler has no chance to stop.
            could_stop = pinged_at is None or attempt.thread is not None
            if could_stop and _is_overdue(attempt):
                self._mark_stuck(attempt)

    def _warn_of_blocking(self, pinged_at: float) -> None:
        task = asyncio.current_task(self._loop)
        attempt = self._running.get(task) if task else None
        if attempt is None or attempt.handler in self._known_to_block:
            return

        blocked_for = time.monotonic() - max(pinged_at, attempt.received_at)
        if blocked_for > min(_BLOCKED_SECONDS, attempt.task.lease_seconds):
            self._known_to_block.add(attempt.handler)
            log.warning(
                "async handler %r is blocking the event loop, which holds up every other handler; "
                "await its slow calls, or make it a plain def so that it runs on a thread",
                attempt.handler,
            )

    def _mark_stuck(self, attempt: Attempt) -> None:
        frees_its_slot = self._slots.note_stuck(attempt)
        log.warning(
            "handler %r (stage %r of run %s) has not stopped %g s after its token fired with %s; %s. It is at:%s",
            attempt.handler,
            attempt.task.stage,
            attempt.task.run_id,
            _GRACE_SECONDS,
            attempt.token.reason,
            "the worker goes on without it"
            if frees_its_slot
            else "it keeps its slot, because too many handlers are stuck, so restart this worker",
            self._location(attempt),
        )
        self._on_stuck(attempt)

    def _location(self, attempt: Attempt) -> str:
        """Format the handler's stack, without the SDK's frames. No variable is shown, so no secret can leak."""
        frames: list[FrameType] = []
        if innermost := sys._current_frames().get(attempt.thread or 0):
            frames = [frame for frame, _ in traceback.walk_stack(innermost)][::-1]
        for task, owner in list(self._running.items()):
            if owner is attempt and not innermost:
                frames = list(_frames_of(task.get_coro()))

        ours = [_module_of(frame).startswith("perdure._") for frame in frames]
        shown = [frame for frame, is_ours in zip(frames, ours, strict=True) if not is_ours]
        # The frames before the SDK's first frame only start the thread, so they are left out too.
        return "".join(
            f"\n{frame.f_code.co_filename}, line {frame.f_lineno}, in {frame.f_code.co_name}"
            for frame in shown[ours.index(True) if any(ours) else 0 :][-_FRAMES_SHOWN:]
        )


def _is_overdue(attempt: Attempt) -> bool:
    if attempt.interrupted_at is None or attempt.stopped or attempt.is_stuck or attempt.runs_local_steps:
        return False
    return time.monotonic() > attempt.interrupted_at + _GRACE_SECONDS


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _frames_of(coroutine: Any) -> Iterator[FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await
