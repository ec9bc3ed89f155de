"""Handles the signals that ask a worker's process to stop."""

import os
import signal
import threading
from collections.abc import Callable

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def on_stop_signal(stop: Callable[[], None]) -> None:
    """Call `stop` on SIGTERM or SIGINT, in this process only.

    A forked child, such as a process of a `multiprocessing.Pool`, gets back the previous signal handlers, so that it
    can still be terminated.
    """

    def handle(*_: object) -> None:
        stop()

    # The event loop's `add_signal_handler` is not used, because its callbacks can't run while code blocks the loop.
    earlier = {number: signal.signal(number, handle) for number in _SIGNALS}
    forking = threading.local()

    # The signals are blocked during a fork. A signal that reached the child before its previous handlers were
    # restored would be lost.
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
