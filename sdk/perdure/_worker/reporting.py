"""Empties the attempts' outboxes, in batches, and holds on to each parcel until the server answers."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from google.protobuf.message import Message

from perdure import _limits as limits
from perdure._bell import Bell
from perdure._enums import CancelReason, ErrorCode
from perdure._errors import Conflict, InvalidRequest, PerdureError, Unavailable
from perdure._transport import Connection
from perdure._worker.attempt import Attempt, failed, released
from perdure._worker.leasing import Accept
from perdure._worker.log import log
from perdure._worker.renewing import note_states
from perdure._worker.slots import Claim, Slots
from perdure.v1 import worker_service_pb2 as wire

_BATCH_ITEMS = limits.RESULTS_WITH_LEASE
_BATCH_BYTES = 4 * limits.MIB
_PAUSE_SECONDS = 0.1
# So that the server finds the next waiting when it has answered one.
_REPORTS_AT_ONCE = 2


class Reporter:
    """Batches form from load alone: each takes what came while the one before was on its way."""

    def __init__(self, connection: Connection, slots: Slots, accept: Accept) -> None:
        self._accept = accept
        self._connection = connection
        self._slots = slots
        self._lock = threading.Lock()
        self._with_news: dict[Attempt, None] = {}
        self._arrived = Bell()
        self._reports_out = 0
        self._to_repeat: list[Callable[[], None]] = []
        self._stopped = False

    def has_news(self, attempt: Attempt) -> None:
        with self._lock:
            self._with_news[attempt] = None
        self._arrived.ring()

    def stop(self) -> None:
        self._stopped = True
        self._arrived.ring()

    def run(self) -> None:
        while not self._stopped:
            self._arrived.wait()
            while self._to_repeat and not self._stopped:
                time.sleep(_PAUSE_SECONDS)
                self._to_repeat.pop(0)()
            if self._reports_out >= _REPORTS_AT_ONCE:
                continue

            with self._lock:
                attempts, self._with_news = self._with_news, {}

            results, renewals = [], []
            for attempt in attempts:
                parcel = attempt.outbox.take()
                if isinstance(parcel, wire.Result):
                    results.append((attempt, parcel))
                elif parcel is not None:
                    self.has_news(attempt)
                    if isinstance(parcel, wire.Renewal):
                        renewals.append((attempt, parcel))
                    else:
                        self._send_spawns(attempt, parcel)

            for batch in _batches(results):
                self._send_results(batch)
            for batch in _batches(renewals):
                self._send_notes(batch)

    def _send_results(self, batch: dict[Attempt, Any]) -> None:
        """The reply brings tasks for the slots that these leave, often the very stages that follow them."""
        claim = self._slots.claim_in_place_of([attempt for attempt in batch if attempt.stopped])
        request = wire.ReportResultsRequest(results=batch.values(), lease=claim.request)
        with self._lock:
            self._reports_out += 1
        self._try_report(batch, claim, request)

    def _try_report(self, batch: dict[Attempt, Any], claim: Claim, request: Message) -> None:
        answer = self._connection.send_on_stream("ReportResults", request).answer
        answer.add_done_callback(partial(self._hear_verdicts, batch, claim, request))

    def _hear_verdicts(
        self, batch: dict[Attempt, Any], claim: Claim, request: Message, answer: Future[bytes]
    ) -> None:
        response = wire.ReportResultsResponse()
        try:
            response.ParseFromString(answer.result())
        except PerdureError as error:
            if isinstance(error, Unavailable) and not self._stopped:
                self._to_repeat.append(partial(self._try_report, batch, claim, request))
                self._arrived.ring()
                return
            self._log_loss(f"{len(batch)} results", error)

        for (attempt, result), told in zip(batch.items(), response.answers, strict=False):
            attempt.receipt.accepted = told.verdict == wire.VERDICT_ACCEPTED and result.HasField("turn")
            if told.verdict == wire.VERDICT_FENCED and not attempt.token.cancelled:
                log.info("stage %r of run %s was superseded", attempt.task.stage, attempt.task.run_id)
        self._accept(claim, response.tasks, list(batch))

        with self._lock:
            self._reports_out -= 1
        if self._with_news:
            self._arrived.ring()

    def _send_notes(self, batch: dict[Attempt, Any]) -> None:
        sent_at = time.monotonic()
        try:
            response = self._deliver("Heartbeat", wire.HeartbeatRequest(leases=batch.values()))
        except PerdureError as error:
            self._log_loss(f"the notes of {len(batch)} attempts", error)
        else:
            note_states(list(batch), wire.HeartbeatResponse.FromString(response).leases, sent_at)

    def _send_spawns(self, attempt: Attempt, request: wire.AppendStagesRequest) -> None:
        try:
            self._deliver("AppendStages", request)
        except InvalidRequest as error:
            attempt.outbox.replace(request, failed(ErrorCode.VALIDATION_ERROR, str(error)))
            attempt.interrupt(CancelReason.REFUSED)
        except PerdureError as error:
            attempt.outbox.replace(request, released())
            # If the attempt is superseded, its next heartbeat says why, and that stops the handler.
            if not isinstance(error, Conflict):
                attempt.interrupt(CancelReason.LEASE_LOST)

    def _deliver(self, method: str, request: Message) -> bytes:
        while True:
            try:
                return self._connection.send_on_stream(method, request).answer.result()
            except Unavailable:
                if self._stopped:
                    raise
                time.sleep(_PAUSE_SECONDS)

    def _log_loss(self, what: str, error: PerdureError) -> None:
        if not self._stopped:
            log.error("the server did not take %s: %s", what, error)


def _batches(parcels: list[tuple[Attempt, Any]]) -> list[dict[Attempt, Any]]:
    batches: list[dict[Attempt, Any]] = []
    room = 0
    for attempt, parcel in parcels:
        size = parcel.ByteSize()
        if size > room or len(batches[-1]) == _BATCH_ITEMS:
            batches.append({})
            room = _BATCH_BYTES
        batches[-1][attempt] = parcel
        room -= size
    return batches
