"""Sends the contents of the attempts' outboxes to the server, in batches, and retries each until it is answered."""

import itertools
import sched
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from google.protobuf.message import Message

from perdure._rpc.transport import Connection
from perdure._shared import limits
from perdure._shared.auto_reset_event import AutoResetEvent
from perdure._shared.enums import CancelReason, ErrorCode
from perdure._shared.errors import Conflict, InvalidRequest, PerdureError, TooLargeForProxy, Unavailable
from perdure._util.worker_log import log
from perdure._worker.attempt import Attempt, failed, released
from perdure._worker.leases.leaser import Accept
from perdure._worker.leases.renewer import apply_lease_states
from perdure._worker.slots import Reservation, Slots
from perdure.v1 import worker_service_pb2 as wire

_BATCH_ITEMS = limits.RESULTS_WITH_LEASE
_PAUSE_SECONDS = 0.1
# Two reports may be in flight, so that the next is already waiting when the server has answered one.
_REPORTS_AT_ONCE = 2
# A call that keeps failing is logged at about five seconds, and then about every half minute.
_TRIES_BEFORE_WARNING = 50
_TRIES_BETWEEN_WARNINGS = 300
# A result that a proxy refused as too large is sent again after a delay, which doubles up to this limit.
_LONGEST_RESEND_DELAY = 30


@dataclass
class _Report:
    """One ReportResults call, which may be tried several times."""

    results: dict[Attempt, wire.Result]
    reservation: Reservation | None
    request: wire.ReportResultsRequest
    # How long the worker waited before it resent a result that a proxy had refused as too large. The delay
    # doubles on each refusal, up to a limit, and is 0 on the first send.
    resend_delay: float
    tries: int = 0


class LocalSteps(Protocol):
    """What the reporter needs of `LocalRunner`."""

    def report_overdue(self) -> float | None: ...

    def on_answers(self, answers: Sequence[tuple[Attempt, wire.ResultAnswer]]) -> set[Attempt]: ...


class Reporter:
    """Sends what the attempts have queued. Each report batches whatever arrived while earlier ones were in flight."""

    def __init__(self, connection: Connection, slots: Slots, accept: Accept) -> None:
        self._accept = accept
        self._connection = connection
        self._slots = slots
        self._lock = threading.Lock()
        self._attempts_to_flush: dict[Attempt, None] = {}
        self._arrived = AutoResetEvent()
        self._reports_in_flight = 0
        self._retries = sched.scheduler()
        self._stopped = False
        self._is_leasing = True

    def on_outbox_change(self, attempt: Attempt) -> None:
        with self._lock:
            self._attempts_to_flush[attempt] = None
        self._arrived.set()

    def note_leasing_ended(self) -> None:
        self._is_leasing = False
        self._arrived.set()

    def stop(self) -> None:
        self._stopped = True
        self._arrived.set()

    def run(self, local_steps: LocalSteps) -> None:
        self._local_steps = local_steps
        while not self._stopped:
            pauses = (self._retries.run(blocking=False), local_steps.report_overdue())
            self._arrived.wait(min((each for each in pauses if each is not None), default=None))
            # A draining worker first ends its long poll, which would be given the stages that its reports make ready.
            if self._reports_in_flight >= _REPORTS_AT_ONCE or (self._slots.is_closed and self._is_leasing):
                continue

            with self._lock:
                attempts, self._attempts_to_flush = self._attempts_to_flush, {}

            results, renewals = [], []
            for attempt in attempts:
                message = attempt.outbox.take()
                if isinstance(message, wire.Result):
                    if attempt.stopped:
                        message.busy_seconds = attempt.busy_seconds
                    results.append((attempt, message))
                elif message is not None:
                    self.on_outbox_change(attempt)
                    if isinstance(message, wire.Renewal):
                        renewals.append((attempt, message))
                    else:
                        self._send_spawns(attempt, message)

            for batch in _batches(results):
                self._send_results(batch)
            for batch in _batches(renewals):
                self._send_heartbeat_data(batch)

    def _later(self, seconds: float, job: Callable[..., None], *arguments: Any) -> None:
        self._retries.enter(seconds, 0, job, arguments)
        self._arrived.set()

    def _send_results(self, results: dict[Attempt, wire.Result], resend_delay: float = 0) -> None:
        """Report results, and in the same call ask for new tasks to fill the slots that these results free."""
        leaving = [attempt for attempt in results if attempt.stopped]
        reservation = self._slots.reserve_in_place_of(leaving) if leaving else None
        request = wire.ReportResultsRequest(
            results=results.values(), lease=reservation and reservation.request
        )
        with self._lock:
            self._reports_in_flight += 1
        self._try_report(_Report(results, reservation, request, resend_delay))

    def _try_report(self, report: _Report) -> None:
        report.tries += 1
        answer = self._connection.begin("ReportResults", report.request).answer
        answer.add_done_callback(partial(self._on_response, report))

    def _on_response(self, report: _Report, answer: Future[bytes]) -> None:
        try:
            response = wire.ReportResultsResponse.FromString(answer.result())
        except PerdureError as error:
            self._on_error(report, error)
            return

        answers = list(zip(report.results, response.answers, strict=False))
        for attempt, each in answers:
            if each.keeps_lease:
                continue
            is_whole = not each.discards_turn and not report.results[attempt].HasField("released")
            attempt.receipt.accepted = each.verdict == wire.VERDICT_ACCEPTED and is_whole
            if each.verdict == wire.VERDICT_FENCED and not attempt.token.cancelled:
                log.info("stage %r of run %s was superseded", attempt.task.stage, attempt.task.run_id)
        self._end_report(report, response.tasks, answers)

    def _on_error(self, report: _Report, error: PerdureError) -> None:
        """Retry a failed report or, if the server refused it, send each of its results alone.

        A result is dropped only if the server refuses it when it is sent alone.
        """
        attempt, result = next(iter(report.results.items()))
        acknowledged: list[Attempt] = []

        if self._stopped:
            acknowledged = list(report.results)
        elif isinstance(error, Unavailable):
            _warn_now_and_then(report.tries, f"{len(report.results)} results", error)
            self._later(_PAUSE_SECONDS, self._try_report, report)
            return
        elif len(report.results) > 1:
            for attempt, result in report.results.items():
                self._later(0, self._send_results, {attempt: result})
        elif isinstance(error, TooLargeForProxy):
            log.error("%s is held until it can be delivered: %s", _describe(attempt), error)
            pause = min(2 * report.resend_delay or 1, _LONGEST_RESEND_DELAY)
            self._later(pause, self._resend_result, attempt, result, pause)
        else:
            self._log_loss(_describe(attempt), error)
            acknowledged = [attempt]
        self._end_report(report, (), [(attempt, wire.ResultAnswer()) for attempt in acknowledged])

    def _resend_result(self, attempt: Attempt, result: wire.Result, resend_delay: float) -> None:
        """Try again to send a result that a proxy refused. If the server has ended the attempt, release it instead."""
        if not attempt.is_held:
            result = released()
            result.lease_token = attempt.task.lease_token
        self._send_results({attempt: result}, resend_delay)

    def _end_report(
        self,
        report: _Report,
        tasks: Sequence[wire.Task],
        answers: Sequence[tuple[Attempt, wire.ResultAnswer]],
    ) -> None:
        local = [each for each in answers if each[0].runs_local_steps]
        going_on = self._local_steps.on_answers(local) if local else set()
        if report.reservation or len(going_on) < len(answers):
            self._accept(
                report.reservation, tasks, [attempt for attempt, _ in answers if attempt not in going_on]
            )
        with self._lock:
            self._reports_in_flight -= 1
        if self._attempts_to_flush:
            self._arrived.set()

    def _send_heartbeat_data(self, batch: dict[Attempt, Any]) -> None:
        sent_at = time.monotonic()
        try:
            response = self._deliver("Heartbeat", wire.HeartbeatRequest(leases=batch.values()))
        except PerdureError as error:
            self._log_loss(f"the logs, chunks and progress of {len(batch)} attempts", error)
        else:
            apply_lease_states(list(batch), wire.HeartbeatResponse.FromString(response).leases, sent_at)

    def _send_spawns(self, attempt: Attempt, request: wire.AppendStagesRequest) -> None:
        try:
            self._deliver("AppendStages", request)
        except InvalidRequest as error:
            attempt.outbox.replace(request, failed(ErrorCode.VALIDATION_ERROR, str(error)))
            attempt.interrupt(CancelReason.REFUSED)
        except PerdureError as error:
            attempt.outbox.replace(request, released())
            # `Conflict` means that the server has ended the attempt. The next heartbeat then stops the handler, with
            # the right reason.
            if not isinstance(error, Conflict):
                attempt.interrupt(CancelReason.LEASE_LOST)

    def _deliver(self, method: str, request: Message) -> bytes:
        """Make a call and return its serialized reply, retrying for as long as the server is unavailable."""
        tries = itertools.count(1)
        while True:
            try:
                return self._connection.begin(method, request).answer.result()
            except Unavailable as error:
                if self._stopped:
                    raise
                _warn_now_and_then(next(tries), "a handler's logs, progress or stages", error)
                time.sleep(_PAUSE_SECONDS)

    def _log_loss(self, what: str, error: PerdureError) -> None:
        if not self._stopped:
            log.error("the server did not take %s: %s", what, error)


def _describe(attempt: Attempt) -> str:
    return f"the result of stage {attempt.task.stage!r} of run {attempt.task.run_id}"


def _warn_now_and_then(tries: int, what: str, error: Unavailable) -> None:
    if tries % _TRIES_BETWEEN_WARNINGS == _TRIES_BEFORE_WARNING:
        log.warning("still trying to deliver %s: %s", what, error)


def _batches(messages: list[tuple[Attempt, Any]]) -> list[dict[Attempt, Any]]:
    batches: list[dict[Attempt, Any]] = []
    room = 0
    for attempt, message in messages:
        size = message.ByteSize()
        if size > room or len(batches[-1]) == _BATCH_ITEMS:
            batches.append({})
            room = limits.BATCH_BYTES
        batches[-1][attempt] = message
        room -= size
    return batches
