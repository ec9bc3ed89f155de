"""Renews leases from a second process, for stages that have lost a lease before.

A C call that holds the GIL stops every thread of the worker, including the renewer, and the server can't tell
that from a dead worker. A stage that makes such a call would lose its lease on every attempt. A second
process is not blocked by the worker's GIL. It renews only while the worker is alive, so the server still
notices a real death just as soon.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

from perdure._rpc.transport import Connection
from perdure._shared.endpoints import Endpoints
from perdure._shared.errors import PerdureError
from perdure._util.interpreter import python_executable
from perdure._util.worker_log import log
from perdure._worker.attempt import Attempt
from perdure._worker.leases.renewer import apply_lease_states
from perdure.v1 import worker_service_pb2 as wire

# The child process is given the worker's `sys.path`, so that it imports the same copy of Perdure.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from perdure._worker.leases.backup_renewer_process import main; main()"
)


class BackupRenewer:
    """Starts the second process when an attempt needs it, and kills the process when no attempt does."""

    def __init__(self, endpoints: Endpoints, connection: Connection) -> None:
        self._endpoints = endpoints
        self._connection = connection
        self._lock = threading.Lock()
        self._attempts: set[Attempt] = set()
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False

    def update(self, arrived: Sequence[Attempt] = ()) -> None:
        """Add the `arrived` attempts that have lost a lease before, and drop those that have been acknowledged.

        Call this before the handlers of the new attempts start, since one of them may take the GIL at once.
        """
        added = [attempt for attempt in arrived if attempt.task.lost_leases]
        if not added and not self._attempts:
            return

        with self._lock:
            over = [attempt for attempt in self._attempts if attempt.acknowledged]
            self._attempts = self._attempts.union(added).difference(over)
            if not self._attempts or self._is_closed:
                self._stop()
                return

            changes: dict[str, float | None] = {attempt.task.lease_token: None for attempt in over}
            changes |= {attempt.task.lease_token: attempt.task.lease_seconds for attempt in added}
            try:
                if self._process is None:
                    self._start()
                if changes:
                    self._send(changes)
            except OSError as error:
                log.warning("cannot renew leases from a second process: %s", error)
                self._stop()

    def check(self, attempt: Attempt) -> None:
        """Send one heartbeat now, and fire the attempt's token if its lease is already lost.

        The lease can be lost before the handler starts if the task arrived while this worker was paused.
        """
        request = wire.HeartbeatRequest(leases=[wire.Renewal(lease_token=attempt.task.lease_token)])
        sent_at = time.monotonic()
        # If the server is out of reach, the renewer decides when the lease is lost.
        with contextlib.suppress(PerdureError):
            response = self._connection.call("Heartbeat", request, attempt.task.lease_seconds / 3)
            apply_lease_states([attempt], response.leases, sent_at)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._stop()

    def _start(self) -> None:
        command = [python_executable(), "-c", _PROGRAM, str(os.getpid()), *sys.path]
        nowhere = subprocess.DEVNULL
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere)
        self._send(self._endpoints)

    def _send(self, message: object) -> None:
        assert self._process is not None and self._process.stdin is not None
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()

    def _stop(self) -> None:
        self._attempts.clear()
        process, self._process = self._process, None
        if process is not None:
            # Leaving the block closes the pipe and reaps the child.
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()
