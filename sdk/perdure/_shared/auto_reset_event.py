"""A cheap way for one thread to wake another."""

import threading


class AutoResetEvent:
    """An event for one waiter, which each successful `wait` resets. It is much faster than `threading.Event`."""

    def __init__(self) -> None:
        self._unset = threading.Lock()
        self._unset.acquire()

    def set(self) -> None:
        if self._unset.locked():
            try:
                self._unset.release()
            except RuntimeError:
                # Another thread has just set the event.
                return

    def wait(self, seconds: float | None = None) -> bool:
        """Wait until the event is set or `seconds` pass. Return whether it was set since the last wait."""
        return self._unset.acquire(timeout=-1 if seconds is None else seconds)
