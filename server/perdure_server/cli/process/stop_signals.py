"""Handles SIGTERM and SIGINT in this process, but not in the processes that it forks."""

import os
import signal
import threading
from collections.abc import Callable

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def on_stop_signal(stop: Callable[[], None]) -> None:
    """A forked child, such as one of a `multiprocessing.Pool`, gets the handlers that were there before."""

    def handle(*_: object) -> None:
        stop()

    # These are not the event loop's handlers, which would wait for code that is blocking the loop.
    earlier = {number: signal.signal(number, handle) for number in _SIGNALS}
    forking = threading.local()

    # A signal that reached the child before its handlers were back would be lost, so it is made to wait.
    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore() -> None:
        for number, handler in earlier.items():
            if signal.getsignal(number) is handle:
                signal.signal(number, handler)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)
