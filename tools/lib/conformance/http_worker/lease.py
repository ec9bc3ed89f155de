"""Holds one lease: renews it, sends its notes in order, learns when to stop, and reports its result."""

import threading
from collections import deque
from math import inf
from time import monotonic
from typing import Any, NamedTuple

from lib.conformance.http_worker.rpc import Json, Servers

_BATCH_BYTES, _UNSENT_BYTES, _NOTE_OVERHEAD = 256 * 1024, 4 * 1024 * 1024, 128
# An attempt that ends within this time needs no watch.
_QUIET_SECONDS = 0.1
_REASONS = {
    "ATTEMPT_OUTCOME_CANCELLED": "CANCELLED",
    "ATTEMPT_OUTCOME_SKIPPED": "SKIPPED",
    "ATTEMPT_OUTCOME_RESET": "RERUN",
    "ATTEMPT_OUTCOME_TIMED_OUT": "TIMEOUT",
    "ATTEMPT_OUTCOME_FAILED": "REFUSED",
}

RELEASED: Json = {"released": {}}


class _Note(NamedTuple):
    # The name of a field of `Notes`.
    field: str
    value: Any
    size: int


class Lease:
    def __init__(self, servers: Servers, task: Json) -> None:
        self._servers, self.token, self._period = servers, task["leaseToken"], task["leaseSeconds"]
        self._changed = threading.Condition()
        self._notes: deque[_Note] = deque()
        self._unsent_bytes = self._chunks_sent = 0
        self._reason = ""
        self._is_held = self._is_renewable = True
        self.result: Json | None = None

        self._renewed_at = self._progress_at = monotonic()
        self._timeout_at = self._renewed_at + task.get("timeoutSeconds", inf)
        self._progress_seconds = task.get("progressTimeoutSeconds", inf)

    def stop_reason(self) -> str:
        """Return why the handler must stop, or "". This looks at the clock, as the server may be out of reach."""
        with self._changed:
            if not self._reason and self.result is None:
                if monotonic() > min(self._timeout_at, self._progress_at + self._progress_seconds):
                    self.stop("TIMEOUT")
                elif monotonic() > self._renewed_at + self._period:
                    self._is_renewable = False
                    self.stop("LEASE_LOST")
            return self._reason

    def stop(self, reason: str) -> None:
        with self._changed:
            self._reason = self._reason or reason
            self._changed.notify_all()

    @property
    def is_awaited(self) -> bool:
        """Whether the server may be waiting for the handler to stop."""
        return self.result is None and self._is_renewable and (not self._is_held or self._reason == "TIMEOUT")

    def add_note(self, field: str, value: Any, size: int) -> None:
        """Queue a note. While too much is unsent, first wait, and drop the note if the attempt is stopped."""
        with self._changed:
            if self.await_backlog(_UNSENT_BYTES):
                self._notes.append(_Note(field, value, size + _NOTE_OVERHEAD))
                self._unsent_bytes += size + _NOTE_OVERHEAD
                if field == "progressJson":
                    self._progress_at = monotonic()
                self._changed.notify_all()

    def await_backlog(self, most_bytes: int) -> bool:
        """Wait until no more than this is unsent. Return False if the attempt is stopped first."""
        with self._changed:
            while not self.stop_reason() and self._unsent_bytes > most_bytes:
                self._changed.wait(_QUIET_SECONDS)
            return not self._reason

    def finish(self, result: Json) -> None:
        """Set the result, unless there is one. A stopped handler's own outcome is discarded."""
        with self._changed:
            if reason := self.stop_reason():
                timeout = {"failure": {"code": "TIMEOUT", "message": "the attempt ran out of time"}}
                result = timeout if reason == "TIMEOUT" else RELEASED
            self.result = self.result or result
            self._changed.notify_all()

    def keep(self) -> None:
        """Renew the lease and send its notes, one call at a time, until only the result is left to send."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._notes or self.result, self._seconds_to_renewal())
                if self.result and not self._notes:
                    return
                notes, count = self._next_notes()

            if (count or self._is_renewable) and self._heartbeat(notes):
                with self._changed:
                    self._unsent_bytes -= sum(self._notes.popleft().size for _ in range(count))
                    self._chunks_sent += len(notes.get("chunks", []))
                    self._changed.notify_all()

    def report(self) -> None:
        """Send the result until it is answered, and keep the lease meanwhile."""
        assert self.result is not None
        result = {"leaseToken": self.token, "notes": {"chunksBefore": self._chunks_sent}, **self.result}
        while self._servers.call("ReportResults", {"results": [result]}) is None:
            if self._seconds_to_renewal() == 0:
                self._heartbeat({})

    def watch(self) -> None:
        """Keep a heartbeat waiting at the server, which answers it as soon as it ends the attempt."""
        with self._changed:
            self._changed.wait_for(lambda: self.result, _QUIET_SECONDS)
        while self.result is None and self._is_held and self._is_renewable:
            self._heartbeat({}, wait_seconds=20)

    def _seconds_to_renewal(self) -> float | None:
        return max(self._renewed_at + self._period / 3 - monotonic(), 0) if self._is_renewable else None

    def _next_notes(self) -> tuple[Json, int]:
        """Return the oldest notes, and their number. Progress ends a batch, so it keeps its place among the chunks."""
        notes: Json = {"chunksBefore": self._chunks_sent}
        count = size = 0
        for note in self._notes:
            if size >= _BATCH_BYTES:
                break
            count, size = count + 1, size + note.size
            if note.field == "progressJson":
                notes[note.field] = note.value
                break
            notes.setdefault(note.field, []).append(note.value)
        return notes, count

    def _heartbeat(self, notes: Json, wait_seconds: float = 0) -> bool:
        """Send one heartbeat, and return whether it was answered."""
        request = {"leases": [{"leaseToken": self.token, "notes": notes}], "waitSeconds": wait_seconds}
        sent_at = monotonic()
        if (reply := self._servers.call("Heartbeat", request, max(self._period / 3, 1))) is None:
            return False

        # A reply leaves out the fields that are false or zero.
        [state] = reply["leases"]
        with self._changed:
            if state.get("leaseSeconds"):
                self._renewed_at = max(self._renewed_at, sent_at)
            else:
                self._is_renewable = False
            if not state.get("held"):
                self._is_held = False
                self.stop(_REASONS.get(state.get("outcome"), "LEASE_LOST"))
        return True
