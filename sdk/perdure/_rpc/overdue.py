"""Finds the calls and streams that a proxy has sent to a frozen server, so that they can be retried.

A proxy such as nginx chooses a server for each stream and each unary call, and answers keepalive pings itself. So
the connection looks healthy while some of its calls get no answer. A late answer alone proves nothing, since the
server or the network may just be slow, and retrying would then add to the load. An overdue call is therefore
abandoned only if the address answers some health checks and leaves others unanswered.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

SILENT_SERVER = "a server behind the address has stopped answering"
CHECK_SECONDS = 2

_TICK_SECONDS = 0.5
# A stream that is overdue for this long is abandoned even if every health check is answered. A load balancer that
# has removed a frozen server sends it no checks, but may keep its streams open.
_LONGEST_OVERDUE_SECONDS = 30


class Checks(NamedTuple):
    """The outcomes of several health checks that were sent at once."""

    answered: int
    unanswered: int


class Watched(Protocol):
    def overdue_seconds(self) -> float:
        """Return for how long an answer has been overdue, or zero or less if none is overdue."""

    def abandon(self) -> None:
        """Fail the open calls, so that their callers retry them."""


@dataclass(slots=True, eq=False)
class UnaryCall:
    due_at: float
    cancel: Callable[[], object]

    def overdue_seconds(self) -> float:
        return time.monotonic() - self.due_at

    def abandon(self) -> None:
        self.cancel()


class OverdueWatch:
    """Watches the open calls and streams of one channel, on a thread that runs only while there are any."""

    def __init__(self, check: Callable[[float], Checks]) -> None:
        self._check = check
        self._lock = threading.Lock()
        self._watched: set[Watched] = set()
        self._is_running = False

    def add(self, watched: Watched) -> None:
        with self._lock:
            self._watched.add(watched)
            must_start, self._is_running = not self._is_running, True
        if must_start:
            threading.Thread(target=self._run, name="perdure-overdue", daemon=True).start()

    def remove(self, watched: Watched) -> None:
        self._watched.discard(watched)

    def _run(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                if not (watched := self._watched.copy()):
                    self._is_running = False
                    return
            if overdue := [each for each in watched if each.overdue_seconds() > 0]:
                self._abandon_if_frozen(overdue)

    def _abandon_if_frozen(self, overdue: list[Watched]) -> None:
        checks = self._check(CHECK_SECONDS)
        if not checks.answered:
            return

        for each in overdue:
            # `_LONGEST_OVERDUE_SECONDS` applies only to streams. A stream is overdue when a trivial probe
            # gets no answer, whereas an overdue unary call may just be slow.
            is_given_up = (
                not isinstance(each, UnaryCall) and each.overdue_seconds() > _LONGEST_OVERDUE_SECONDS
            )
            if each in self._watched and each.overdue_seconds() > 0 and (checks.unanswered or is_given_up):
                self.remove(each)
                each.abandon()
        if not checks.unanswered:
            time.sleep(CHECK_SECONDS)
