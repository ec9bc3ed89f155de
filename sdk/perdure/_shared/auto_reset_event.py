"""How one thread wakes another."""

import threading


class AutoResetEvent:
    """An event for one waiter, which resets itself. It takes a fraction of the time of `threading.Event`."""

    def __init__(self) -> None:
        self._silent = threading.Lock()
        self._silent.acquire()

    def set(self) -> None:
        if self._silent.locked():
            try:
                self._silent.release()
            except RuntimeError:
                # Another thread has just rung it.
                return

    def wait(self, seconds: float | None = None) -> bool:
        """Return whether it has rung since the last wait."""
        return self._silent.acquire(timeout=-1 if seconds is None else seconds)
