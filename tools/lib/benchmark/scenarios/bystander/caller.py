"""The bystander: a process that pauses or resumes a run and starts a tiny run every 50 ms, and times each call.

It prints `ready` once it is connected. After SIGTERM it finishes its current calls, and prints its longest wait.
"""

import itertools
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from threading import Event

from perdure import Client, Pipeline, Unavailable

INTERVAL_SECONDS = 0.05
# A call that gets no answer counts as a wait of this length.
TIMEOUT_SECONDS = 30


def _seconds_of(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    with suppress(Unavailable):
        call()
    return time.perf_counter() - began


def _main(address: str) -> None:
    stopped = Event()
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    tiny = Pipeline("bystander").wait_for_signal("never")

    with Client(address, timeout=TIMEOUT_SECONDS) as client:
        run = client.start(tiny)
        print("ready", flush=True)

        worst = 0.0
        for write in itertools.cycle([run.pause, run.resume]):
            worst = max(worst, _seconds_of(write), _seconds_of(lambda: client.start(tiny)))
            if stopped.is_set():
                break
            time.sleep(INTERVAL_SECONDS)
        print(worst)


if __name__ == "__main__":
    _main(sys.argv[1])
