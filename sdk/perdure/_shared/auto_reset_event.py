"""How one thread wakes another."""

import threading


class AutoResetEvent:
    """An event for one waiter, which resets itself. It takes a fraction of the time of `threading.Event`."""

    def __init__(self) -> None:
        self._unset = threading.Lock()
        self._unset.acquire()

    def set(self) -> None:
        if self._unset.locked():
            try:
                self._unset.release()
            except RuntimeError:
                # Another thread has just rung it.
                return

    def wait(self, seconds: float | None = None) -> bool:
        """Return whether it has rung since the last wait."""
        return self._unset.acquire(timeout=-1 if seconds is None else seconds)
