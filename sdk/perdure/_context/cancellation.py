"""Tells a handler that its work is no longer wanted."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from functools import partial

from perdure._definitions.arguments import Duration, optional_seconds
from perdure._shared.enums import CancelReason
from perdure._util.worker_log import log


class CancellationToken:
    """Tells a handler to stop. It is `ctx.cancellation`.

    The token fires when the stage is cancelled, skipped, rerun or timed out, when the lease is lost, or when the
    worker must stop. Whatever the handler returns or raises after that is discarded. An async handler also gets
    `asyncio.CancelledError`. A plain function can't be interrupted, so it should check the token now and then.
    """

    def __init__(self, deadline: float | None = None) -> None:
        self._deadline = deadline
        self._reason: CancelReason | None = None
        self._lock = threading.Lock()
        self._listeners: list[Callable[[], object]] = []

    @property
    def cancelled(self) -> bool:
        """Whether the token has fired."""
        return self._reason is not None

    @property
    def reason(self) -> CancelReason | None:
        """Why the token fired, or None if it has not."""
        return self._reason

    @property
    def remaining(self) -> float | None:
        """The seconds until the attempt's timeout, or None if it has no timeout."""
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0)

    def raise_if_cancelled(self) -> None:
        """Raise `asyncio.CancelledError`, which `except Exception` does not catch, if the token has fired."""
        if self._reason is not None:
            raise asyncio.CancelledError(self._reason)

    def wait(self, timeout: Duration | None = None) -> bool:
        """Block this thread until the token fires or `timeout` passes, and return whether it fired."""
        fired = threading.Event()
        self._listen(fired.set)
        try:
            return fired.wait(optional_seconds(timeout, "timeout"))
        finally:
            with self._lock, contextlib.suppress(ValueError):
                self._listeners.remove(fired.set)

    def on_cancel(self, callback: Callable[[], object]) -> None:
        """Call `callback` once when the token fires, or at once if it has already fired.

        If this is called from an event loop, the callback runs on that loop. Otherwise it gets its own
        thread.
        """
        if self.cancelled:
            _guarded(callback)
            return

        try:
            self._listen(partial(asyncio.get_running_loop().call_soon_threadsafe, _guarded, callback))
        except RuntimeError:
            self._listen(threading.Thread(target=_guarded, args=[callback], daemon=True).start)

    def _listen(self, listener: Callable[[], object]) -> None:
        """Call `listener` when the token fires. It runs on the thread that fires the token, so it must be quick."""
        with self._lock:
            if self._reason is None:
                self._listeners.append(listener)
                return
        listener()

    def _fire(self, reason: CancelReason) -> None:
        with self._lock:
            self._reason = self._reason or reason
            listeners, self._listeners = self._listeners, []

        for listener in listeners:
            with contextlib.suppress(RuntimeError):  # The listener's event loop has closed.
                listener()


def _guarded(callback: Callable[[], object]) -> None:
    try:
        callback()
    except Exception:
        log.exception("an on_cancel callback failed")
