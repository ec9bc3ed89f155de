"""Runs workflows' turns on threads, away from the event loop on which handlers run.

Turns are short, so one thread takes many of them in a row. Another thread joins in when the first is about to block
on a call to the server, or when a turn has been queued for too long.
"""

import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import inf
from typing import Any

from perdure._app.app import NameAndVersion
from perdure._definitions.handler import Handler
from perdure._payloads.blob import current_server, without_uploads
from perdure._rpc.transport import Connection
from perdure._util import tracing
from perdure._worker.attempt import Attempt
from perdure._worker.leases.task_pages import read_task_page
from perdure._worker.thread_pool import ThreadPool
from perdure._worker.workflows.turns import Turns
from perdure.v1 import worker_service_pb2 as wire

_LONGEST_QUEUE_SECONDS = 0.1
# A new job gets no thread of its own if some thread began a job less than this long ago, and so will soon be free.
_LONGEST_JOB_SECONDS = 0.01
_NO_UPLOADS = without_uploads(
    "a workflow cannot upload a Blob, because its code is replayed; do that in an @app.handler"
)


class TurnRunner:
    def __init__(
        self,
        workflows: Mapping[NameAndVersion, Handler[Any, Any]],
        connection: Connection,
        turns: Turns,
        threads: ThreadPool,
        on_stopped: Callable[[Attempt], None],
        run_locally: Callable[[Attempt, wire.Result], bool],
    ) -> None:
        self._workflows = workflows
        self._connection = connection
        self._turns = turns
        self._threads = threads
        self._on_stopped = on_stopped
        self._run_locally = run_locally
        # The jobs that run workflow code, each with the time at which it was queued.
        self._queue: deque[tuple[Callable[[], None], float]] = deque()
        # When a thread last took a job, if it will come back for more.
        self._served_at = -inf

    def start(self, attempts: Sequence[Attempt]) -> None:
        """Queue the turns, from any thread."""
        for attempt in attempts:
            self.submit(partial(self._take_turn, attempt))

    def submit(self, job: Callable[[], None]) -> None:
        """Queue a job that runs workflow code, from any thread."""
        self._queue.append((job, now := time.monotonic()))
        if now > self._served_at + _LONGEST_JOB_SECONDS:
            self._add_thread()

    def check(self) -> None:
        """Look for deadlocked code and for jobs that have waited too long. Call this several times a second."""
        self._turns.check_for_deadlocks()
        for _, queued_at in self._queue.copy():
            if time.monotonic() > queued_at + _LONGEST_QUEUE_SECONDS:
                self._add_thread()

    def _add_thread(self) -> None:
        if self._queue:
            self._served_at = time.monotonic()
            self._threads.start(partial(contextvars.Context().run, self._run_jobs))

    def _run_jobs(self) -> None:
        current_server.set(_NO_UPLOADS)
        while True:
            try:
                job, _ = self._queue.popleft()
            except IndexError:
                self._served_at = -inf
                # A job that was queued just now may have been left for this thread, so look again before leaving.
                if not self._queue:
                    return
            else:
                self._served_at = time.monotonic()
                job()

    def _take_turn(self, attempt: Attempt) -> None:
        handler = self._workflows[attempt.handler, attempt.task.turn.version or 1]
        attempt.thread = threading.get_ident()
        try:
            with tracing.attempt_span(attempt.task) as span:
                result = self._turns.take(handler, attempt, partial(self._read_history, attempt))
                tracing.note_result(span, result)
            if self._run_locally(attempt, result):
                return
            attempt.finish(result)
        except BaseException:
            attempt.finish_without_result()
        self._on_stopped(attempt)

    def _read_history(self, attempt: Attempt, request: wire.ReadTaskRequest) -> wire.ReadTaskResponse:
        self._served_at = -inf
        self._add_thread()
        return read_task_page(self._connection, attempt, request)
