"""Renews the worker's leases, and fires the cancellation token of an attempt that times out or loses its lease."""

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

# How often the leases are checked. An attempt that ends within one tick needs no heartbeat at all.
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
    """Sends two kinds of heartbeat, and never blocks on either.

    The first kind is a renewal. The server answers it at once, so the worker knows how long its leases last.
    The second kind is a watch: a long poll that the server answers when it ends one of the attempts, so that
    a handler learns of a cancel at once. The watch is replaced whenever there are new attempts.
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
        lasting = [
            attempt
            for attempt in attempts
            if attempt.renewing and attempt.has_lease and now - attempt.received_at >= tick
        ]

        is_due = any(attempt.expires_at - now <= attempt.task.lease_seconds * 2 / 3 for attempt in lasting)
        # If the last renewal is overdue, send another anyway. Behind a proxy, it may reach a different server.
        if is_due and (self._renewal is None or self._renewal.done() or now > self._renewal_overdue_at):
            self._renewal = self._send(lasting, wait=0)
            self._renewal_overdue_at = now + lasting[0].task.lease_seconds / 4

        # Watch an attempt even if it has already timed out in this worker, because the server enforces a
        # timeout only on a lease for which it has had a heartbeat.
        wanted = [attempt for attempt in lasting if attempt.is_held]
        if self._watch is None or self._watch.done() or not self._watched.issuperset(wanted):
            self._replace_watch(wanted)

    def _replace_watch(self, attempts: list[Attempt]) -> None:
        if self._watch is not None:
            self._watch.cancel()
        self._watch = self._send(attempts, wait=_WATCH_SECONDS) if attempts else None
        self._watched = set(attempts)

    def _send(self, attempts: list[Attempt], wait: float) -> "grpc.Future[Any] | None":
        """Start a heartbeat. Errors are ignored, since the next tick sends another and the leaser logs outages."""
        leases = [wire.Renewal(lease_token=attempt.task.lease_token) for attempt in attempts]
        request = wire.HeartbeatRequest(leases=leases, wait_seconds=wait)

        # If there are other servers, give up on a silent one while there is still time to renew at another.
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
    """Apply a heartbeat's reply: extend each lease, and interrupt each attempt that the server has ended."""
    for attempt, state in zip(attempts, states, strict=True):
        attempt.expires_at = max(attempt.expires_at, sent_at + state.lease_seconds)
        if not state.held:
            # The server has ended the attempt. If `lease_seconds > 0`, a workflow or a concurrency limit is
            # waiting for the handler to stop, so keep renewing the lease until it does.
            attempt.is_held = False
            attempt.renewing = attempt.is_awaited = state.lease_seconds > 0
            attempt.interrupt(reason_for(state.outcome))


def reason_for(outcome: run_pb2.AttemptOutcome) -> CancelReason:
    """Return why a handler must stop whose attempt the server has ended with this outcome."""
    return _REASONS.get(outcome, CancelReason.LEASE_LOST)


def allow_for_pause(attempt: Attempt, now: float) -> None:
    """Extend the lease's local deadline if the renewer could not run for a while, as when a handler held the GIL.

    The lease may still be valid, for example because the backup renewer kept it. The extension gives the renewer
    time to ask the server before it declares the lease lost.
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
    """Enforce the attempt's timeouts and its lease's expiry. The server does this too, but may be out of reach."""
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
