"""Keeps leases alive, and fires the token of an attempt that has lost its own."""

import threading
import time
from collections.abc import Callable, Sequence
from math import inf
from typing import Any

import grpc

from perdure._rpc.transport import Connection
from perdure._shared.enums import CancelReason
from perdure._util.worker_log import log
from perdure._worker.attempt import Attempt
from perdure._worker.slots import Slots
from perdure.v1 import run_pb2
from perdure.v1 import worker_service_pb2 as wire

# An attempt that ends within a tick costs no heartbeat at all.
_TICK_SECONDS = 0.15
_WATCH_SECONDS = 30

_REASONS = {
    run_pb2.ATTEMPT_OUTCOME_CANCELLED: CancelReason.CANCELLED,
    run_pb2.ATTEMPT_OUTCOME_SKIPPED: CancelReason.SKIPPED,
    run_pb2.ATTEMPT_OUTCOME_RESET: CancelReason.RERUN,
    run_pb2.ATTEMPT_OUTCOME_TIMED_OUT: CancelReason.TIMEOUT,
    run_pb2.ATTEMPT_OUTCOME_FAILED: CancelReason.REFUSED,
}


class Renewer:
    """Makes two kinds of heartbeat, and waits for neither.

    A renewal is answered at once, so the worker knows how long its leases last. A watch is held by the
    server until it ends one of the attempts, and is replaced whenever there are new ones to watch.
    """

    def __init__(self, connection: Connection, slots: Slots, each_tick: Callable[[], None]) -> None:
        self._connection = connection
        self._slots = slots
        self._each_tick = each_tick
        self._stopped = threading.Event()

        self._renewal: grpc.Future[Any] | None = None
        self._renewal_overdue_at = inf
        self._watch: grpc.Future[Any] | None = None
        self._watched: set[Attempt] = set()

    def stop(self) -> None:
        self._stopped.set()
        self._slots.occupied.set()

    def run(self) -> None:
        while not self._stopped.is_set():
            attempts = self._slots.attempts()
            if not attempts:
                self._replace_watch([])
                self._slots.occupied.wait()
                continue

            tick = min(_TICK_SECONDS, attempts[0].task.lease_seconds / 10)
            self._tick(attempts, tick)
            self._each_tick()
            self._stopped.wait(tick)

    def _tick(self, attempts: list[Attempt], tick: float) -> None:
        now = time.monotonic()
        for attempt in attempts:
            allow_for_pause(attempt, now)
        attempts = [attempt for attempt in attempts if attempt.renewing and not attempt.acknowledged]
        for attempt in attempts:
            _enforce_limits(attempt, now)
        lasting = [attempt for attempt in attempts if attempt.renewing and now - attempt.received_at >= tick]

        is_due = any(attempt.expires_at - now <= attempt.task.lease_seconds * 2 / 3 for attempt in lasting)
        # Behind a proxy, a second renewal may reach another server while the first is unanswered.
        if is_due and (self._renewal is None or self._renewal.done() or now > self._renewal_overdue_at):
            self._renewal = self._send(lasting, wait=0)
            self._renewal_overdue_at = now + lasting[0].task.lease_seconds / 4

        # An attempt that timed out here is watched too, since the server times out only a lease that it has heard of.
        wanted = [attempt for attempt in lasting if attempt.is_held]
        if self._watch is None or self._watch.done() or not self._watched.issuperset(wanted):
            self._replace_watch(wanted)

    def _replace_watch(self, attempts: list[Attempt]) -> None:
        if self._watch is not None:
            self._watch.cancel()
        self._watch = self._send(attempts, wait=_WATCH_SECONDS) if attempts else None
        self._watched = set(attempts)

    def _send(self, attempts: list[Attempt], wait: float) -> "grpc.Future[Any] | None":
        """If it fails, the next tick sends another. The leaser is the one that logs an outage."""
        leases = [wire.Renewal(lease_token=attempt.task.lease_token) for attempt in attempts]
        request = wire.HeartbeatRequest(leases=leases, wait_seconds=wait)

        # A server that has gone silent must be left while there is still time to renew at another.
        allowed = attempts[0].task.lease_seconds / (4 if self._connection.has_spares else 1)
        sent_at = time.monotonic()
        return self._connection.send(
            "Heartbeat",
            request,
            wait + allowed,
            lambda response: apply_lease_states(attempts, response.leases, sent_at),
        )


def apply_lease_states(
    attempts: Sequence[Attempt], states: Sequence[wire.LeaseState], sent_at: float
) -> None:
    for attempt, state in zip(attempts, states, strict=True):
        attempt.expires_at = max(attempt.expires_at, sent_at + state.lease_seconds)
        if not state.held:
            # A workflow or a policy may be waiting for this handler to stop, for as long as its lease is renewed.
            attempt.is_held = False
            attempt.renewing = attempt.is_awaited = state.lease_seconds > 0
            attempt.interrupt(_REASONS.get(state.outcome, CancelReason.LEASE_LOST))


def allow_for_pause(attempt: Attempt, now: float) -> None:
    """Notice that the renewer could not run, as when a handler held the GIL.

    It has then not yet tried to renew, and the lease may have been kept meanwhile, so the server gets time to say.
    """
    period = attempt.task.lease_seconds
    pause, attempt.checked_at = now - attempt.checked_at, now
    if pause > period / 3:
        attempt.expires_at = max(attempt.expires_at, now + period / 3)
    if pause > period and not attempt.stopped:
        log.warning(
            "this worker was held up for %.0f s, longer than a lease, while handler %r ran (stage %r of run %s); "
            "a handler held the GIL, or the process was suspended",
            pause,
            attempt.handler,
            attempt.task.stage,
            attempt.task.run_id,
        )


def _enforce_limits(attempt: Attempt, now: float) -> None:
    """The server does this too, but it may be out of reach."""
    if attempt.stopped:
        return

    task = attempt.task
    silent_until = attempt.outbox.progress_at + (task.progress_timeout_seconds or inf)
    if min(attempt.timeout_at, silent_until) <= min(now, attempt.expires_at) and not attempt.token.cancelled:
        if attempt.timeout_at <= silent_until:
            message = f"the attempt did not finish within its timeout of {task.timeout_seconds:g} s"
        else:
            message = f"the attempt saved no progress for {task.progress_timeout_seconds:g} s"
        attempt.time_out(message)
    elif now >= attempt.expires_at:
        attempt.renewing = False
        attempt.interrupt(CancelReason.LEASE_LOST)
