"""One lease, from when it arrives until its handler has stopped and its result is answered."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from perdure._context.cancellation import CancellationToken
from perdure._context.outbox import Outbox
from perdure._shared.enums import CancelReason, ErrorCode
from perdure._util.worker_log import log
from perdure.v1 import worker_service_pb2 as wire


@dataclass(slots=True)
class Receipt:
    """Says whether the server took the result, to whoever outlives the attempt."""

    accepted: bool = False


class Attempt:
    """Its times are on the monotonic clock, so they hold when the server is out of reach."""

    def __init__(self, task: wire.Task, on_outbox_change: Callable[["Attempt"], None]) -> None:
        self.task = task
        self.context_source = task
        self.handler: str = task.handler
        self.received_at = time.monotonic()
        # When the worker last looked after its lease.
        self.checked_at = self.received_at
        self.expires_at = self.received_at + task.lease_seconds
        self.timeout_at = self.received_at + task.timeout_seconds if task.timeout_seconds else inf

        self.token = CancellationToken(self.timeout_at if task.timeout_seconds else None)
        self.outbox = Outbox(task.lease_token, lambda: on_outbox_change(self))
        self.receipt = Receipt()
        self.renewing = True
        # This turns false once the server has said that it ended the attempt.
        self.is_held = True
        # The server has ended the attempt, and keeps its lease until the handler has stopped.
        self.is_awaited = False
        self.interrupted_at: float | None = None
        # The handler was asked to stop, and has not done so in time.
        self.is_stuck = False
        # The id of the thread on which its code is running, unless that is the event loop's.
        self.thread: int | None = None
        self.stopped = False
        self.acknowledged = False

    def finish(self, result: wire.Result) -> None:
        """The handler has ended. If its token has fired, the stage is handed back instead."""
        self.stopped = True
        self.outbox.close(released() if self.token.cancelled else result)

    def finish_without_result(self) -> None:
        """Record that the attempt's task or thread was ended before it produced a result."""
        if self.token.cancelled:
            self.finish(released())
        else:
            # This is not the handler's failure. But a released stage uses no retry, so it could repeat for ever.
            log.warning(
                "the task of handler %r was ended from outside, so its lease will expire", self.handler
            )
            self.stopped = self.acknowledged = True

    def interrupt(self, reason: CancelReason) -> None:
        """Ask the handler to stop. A result that it has already given stands."""
        if not self.stopped:
            self.interrupted_at = self.interrupted_at or time.monotonic()
            self.token._fire(reason)

    def time_out(self, message: str) -> None:
        """Ask the handler to stop, and report a timeout once it has. A result that it has already given stands."""
        self.outbox.seal(failed(ErrorCode.TIMEOUT, message))
        self.interrupt(CancelReason.TIMEOUT)

    def hand_back(self) -> None:
        """Report the attempt without waiting for its handler: as released, unless it has a result."""
        self.outbox.close(released())

    def give_up(self, reason: CancelReason, result: wire.Result) -> None:
        """Report this without waiting for the handler to stop, unless it already has a result."""
        if self.outbox.close(result):
            self.interrupt(reason)


def released() -> wire.Result:
    return wire.Result(released=wire.Released())


def failed(code: str, message: str) -> wire.Result:
    return wire.Result(failure=wire.Failure(code=code, message=message))
