"""An append-only file in which handlers and callers record what they saw.

It survives a SIGKILL and does not depend on Perdure, so the checks can compare it with what the servers stored.
"""

import json
import os
import threading
import time
from collections.abc import Collection
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

PATH_VARIABLE = "CHAOS_LEDGER"

AttemptKey = tuple[str, str, int]


class Event(StrEnum):
    # Handlers write these three. The detail of BEGAN is the list of outputs that the handler was given.
    BEGAN = "began"
    RETURNED = "returned"
    RAISED = "raised"
    # Callers write these four, once a server has answered. Their details are, in order, the run's number, the
    # signal's payload, the run's result and the error.
    STARTED = "started"
    SIGNALLED = "signalled"
    ANSWERED = "answered"
    REFUSED = "refused"
    # The callers of transfers write these two, with the transfer's id as the stage. SETTLED has the outcome.
    ORDERED = "ordered"
    SETTLED = "settled"


class Entry(NamedTuple):
    event: str
    at: float
    pid: int
    run: str
    stage: str
    attempt: int
    detail: Any
    # A random id for one call of a handler. The attempt number is not enough, since numbers repeat after a restore.
    call_id: str = ""
    idempotency_key: str = ""
    # When a caller first sent the call.
    asked_at: float = 0

    @property
    def key(self) -> AttemptKey:
        return (self.run, self.stage, self.attempt)


class Writer:
    def __init__(self, path: Path) -> None:
        self._path = path

    def note(
        self, event: Event, run: str, stage: str = "", attempt: int = 0, detail: Any = None, **fields: Any
    ) -> None:
        entry = Entry(event, time.time(), os.getpid(), run, stage, attempt, detail, **fields)
        # A single write keeps the lines of different processes apart. A kill can still cut a line short, so each
        # entry begins with a newline too.
        with self._path.open("ab", buffering=0) as file:
            file.write(f"\n{json.dumps(entry)}\n".encode())


class Reader:
    """Follows the ledger as it grows. Threads may share it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._offset = 0
        self._entries: list[Entry] = []
        self._unfinished: dict[AttemptKey, Entry] = {}

    def entries(self) -> list[Entry]:
        with self._lock:
            self._read_new_lines()
            return list(self._entries)

    def in_flight(self, pids: Collection[int]) -> int:
        """Return how many handlers in these processes began before this call and have not ended."""
        now = time.time()
        with self._lock:
            self._read_new_lines()
            return sum(entry.pid in pids and entry.at < now for entry in self._unfinished.values())

    def _read_new_lines(self) -> None:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(whole + newline)

        for line in filter(None, whole.splitlines()):
            try:
                entry = Entry(*json.loads(line))
            except ValueError:
                continue

            self._entries.append(entry)
            if entry.event == Event.BEGAN:
                self._unfinished[entry.key] = entry
            else:
                self._unfinished.pop(entry.key, None)
