"""The deadline of a client's wait, which it spends on a series of long polls."""

import time
from math import inf, isnan
from typing import Any

from perdure._client.drivers import Call
from perdure._definitions.arguments import Duration, seconds
from perdure._shared.errors import InvalidRequest

LONG_POLL_SECONDS = 30
# A long poll's deadline is this much later than the end of the server's wait, so that the reply can arrive.
REPLY_SECONDS = 1
_FIRST_POLL_SECONDS = 5


class Deadline:
    def __init__(self, timeout: Duration | None) -> None:
        self.allowed = inf if timeout is None else seconds(timeout, "timeout")
        if isnan(self.allowed):
            raise InvalidRequest("timeout must be a number of seconds, not NaN")
        self._ends_at = time.monotonic() + self.allowed

    @property
    def has_passed(self) -> bool:
        return not time.monotonic() < self._ends_at

    def poll(self, method: str, request: Any) -> Call:
        """Return the next long poll. This sets the request's `wait_seconds`."""
        request.wait_seconds = wait = min(self._left, LONG_POLL_SECONDS)
        return Call(method, request, wait + REPLY_SECONDS)

    def first_poll(self, method: str, request: Any, client_timeout: float) -> Call:
        """Return a request that stores something and then waits.

        The wait is short, so that the request is retried for about as long as any other that stores something.
        """
        request.wait_seconds = min(self._left, _FIRST_POLL_SECONDS, client_timeout / 2)
        return Call(method, request, min(client_timeout, self._left + _FIRST_POLL_SECONDS))

    @property
    def _left(self) -> float:
        return max(self._ends_at - time.monotonic(), 0)
