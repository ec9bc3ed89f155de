"""The worker's record of one lease, from the task's arrival until its code has stopped and its result is
acknowledged.
"""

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
    """Whether the server accepted a turn's result. A cached workflow instance keeps this after the attempt is freed."""

    accepted: bool = False
    # The instance has got further than the result that was sent, so an acceptance says nothing about it.
    is_void: bool = False

    @property
    def is_valid(self) -> bool:
        return self.accepted and not self.is_void


class Attempt:
    """One lease that the worker holds. Its deadlines are on the local monotonic clock, so they need no server."""

    def __init__(self, task: wire.Task, on_outbox_change: Callable[["Attempt"], None]) -> None:
        self.task = task
        # The task from which to read the run's context. If several tasks in one reply have the same context,
        # the server sends it with only one of them.
        self.context_source = task
        self.handler: str = task.handler
        self.received_at = time.monotonic()
        # When the renewer last checked this lease. A long gap shows that the worker was paused.
        self.checked_at = self.received_at
        self.expires_at = self.received_at + task.lease_seconds
        self.timeout_at = self.received_at + task.timeout_seconds if task.timeout_seconds else inf

        self.token = CancellationToken(self.timeout_at if task.timeout_seconds else None)
        self.outbox = Outbox(task.lease_token, lambda: on_outbox_change(self))
        self.receipt = Receipt()
        # False for a local step, until the server has given it a lease of its own.
        self.has_lease = True
        # True for a turn that has gone on to local steps. Between its results, no code of its own is running.
        self.runs_local_steps = False
        # Whether the renewer should still renew the lease.
        self.renewing = True
        # Whether the worker still holds the lease. It turns false once the server says that it ended the attempt.
        self.is_held = True
        # The server has ended the attempt, but keeps renewing its lease, because a workflow or a concurrency
        # limit is waiting for the handler to stop.
        self.is_awaited = False
        # When the handler was first asked to stop, or None.
        self.interrupted_at: float | None = None
        # The handler was asked to stop, and has not done so in time.
        self.is_stuck = False
        # The id of the thread that is running the attempt's code. None while the code is on the event loop.
        self.thread: int | None = None
        # How long the attempt's code has run, with that of a turn's local steps.
        self.busy_seconds = 0.0
        # The handler's code has ended.
        self.stopped = False
        # The server has answered the result, or no result will be sent. With `stopped`, this frees the slot.
        self.acknowledged = False

    def give_lease(self, lease_token: str) -> None:
        self.task.lease_token = self.outbox.lease_token = lease_token
        self.has_lease = True

    def finish(self, result: wire.Result) -> None:
        """Report the result of a handler that has ended. If its token has fired, hand the stage back instead."""
        self.stopped = True
        self.outbox.close(released() if self.token.cancelled else result)

    def finish_without_result(self) -> None:
        """Record that the attempt's task or thread was ended before it produced a result."""
        if self.token.cancelled:
            self.finish(released())
        else:
            # Report nothing, and let the lease expire. A failure would blame the handler unfairly, and a
            # release uses no retry, so the stage could be released and leased again for ever.
            log.warning(
                "the task of handler %r was ended from outside, so its lease will expire", self.handler
            )
            self.stopped = self.acknowledged = True

    def interrupt(self, reason: CancelReason) -> None:
        """Ask the handler to stop. If it has already returned, its result is kept."""
        if not self.stopped:
            self.interrupted_at = self.interrupted_at or time.monotonic()
            self.token._fire(reason)

    def time_out(self, message: str) -> None:
        """Ask the handler to stop, and report a timeout once it has. If it has already returned, its result is kept."""
        self.outbox.seal(failed(ErrorCode.TIMEOUT, message))
        self.interrupt(CancelReason.TIMEOUT)

    def hand_back(self) -> None:
        """Report the attempt now, without waiting for its handler.

        If the attempt has no result yet, it is reported as released, so that another worker can take the
        stage.
        """
        self.outbox.close(released())

    def give_up(self, reason: CancelReason, result: wire.Result) -> None:
        """Report `result` now and ask the handler to stop, unless the attempt already has a result."""
        if self.outbox.close(result):
            self.interrupt(reason)


def released() -> wire.Result:
    """Return the result that hands a stage back to the server, without using a retry."""
    return wire.Result(released=wire.Released())


def failed(code: str, message: str) -> wire.Result:
    return wire.Result(failure=wire.Failure(code=code, message=message))
