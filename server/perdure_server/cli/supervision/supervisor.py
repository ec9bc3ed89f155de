"""Runs several workers with this process's own command line, replaces those that end, and stops them together."""

import logging
import selectors
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from math import inf

import typer

from perdure import PerdureError
from perdure._util.stop_signals import on_stop_signal
from perdure._worker.processes.kept_process import KeptProcess, describe_exit
from perdure_server.cli.errors import ExitCode
from perdure_server.cli.process.log_format import log_to_stderr

log = logging.getLogger("perdure.supervisor")

_PROGRAM = "perdure_server.cli.supervision.worker_program"
_TICK_SECONDS = 0.1
_FIRST_DELAY_SECONDS, _LONGEST_DELAY_SECONDS = 0.5, 30
# A worker that has run for this long is restarted after the first delay again.
_STEADY_SECONDS = 60
# A worker that is still there this long after the end of its drain is killed.
_EXIT_SECONDS = 5


@dataclass
class _Supervised:
    """One of the numbered workers. Its process is replaced whenever it ends."""

    number: int
    start_at: float
    process: KeptProcess | None = None
    # When the present process began to serve, or None if it has not.
    serving_since: float | None = None
    has_ever_served: bool = False
    delay: float = _FIRST_DELAY_SECONDS


def supervise(count: int, drain_seconds: float, *, json_logs: bool) -> None:
    log_to_stderr(as_json=json_logs)
    _Supervisor(count, drain_seconds).run()


class _Supervisor:
    def __init__(self, count: int, drain_seconds: float) -> None:
        # The others start once the first is serving, so that an app which can't be loaded says so only once.
        self._workers = [_Supervised(number, 0 if number == 1 else inf) for number in range(1, count + 1)]
        self._drain_seconds = drain_seconds
        self._selector = selectors.DefaultSelector()
        self._stops_asked = self._stops_sent = 0
        self._kill_at = inf
        self._failure: Exception | None = None

    def run(self) -> None:
        on_stop_signal(self._ask_to_stop)
        while not self._stops_asked or self._selector.get_map():
            for worker in self._workers:
                if worker.process is None and not self._stops_asked and time.monotonic() >= worker.start_at:
                    self._start(worker)
            for key, _ in self._selector.select(_TICK_SECONDS):
                self._on_readable(key.data)
            self._forward_stops()
        if self._failure is not None:
            raise self._failure

    def _ask_to_stop(self) -> None:
        self._stops_asked += 1

    def _fail(self, failure: Exception) -> None:
        self._failure = failure
        self._stops_asked = self._stops_asked or 1

    def _start(self, worker: _Supervised) -> None:
        worker.serving_since = None
        try:
            worker.process = KeptProcess(_PROGRAM, [str(worker.number), *sys.argv])
        except OSError as error:
            self._fail(PerdureError(f"cannot start worker {worker.number}: {error}"))
        else:
            self._selector.register(worker.process.socket, selectors.EVENT_READ, worker)

    def _on_readable(self, worker: _Supervised) -> None:
        """Handle the byte that a worker sends once it is serving, or else the end of its process."""
        assert worker.process is not None
        with suppress(ConnectionError):
            if worker.process.socket.recv(1):
                worker.serving_since, worker.has_ever_served = time.monotonic(), True
                for other in self._workers:
                    if other.start_at == inf:
                        other.start_at = 0
                return

        process, worker.process = worker.process, None
        self._selector.unregister(process.socket)
        process.socket.close()
        process.wait_briefly(_EXIT_SECONDS)
        process.kill()
        status = process.wait()
        if not self._stops_asked:
            self._replace(worker, status)

    def _replace(self, worker: _Supervised, status: int) -> None:
        now = time.monotonic()
        if worker.serving_since is None and status == ExitCode.ERROR:
            # The worker has printed the reason.
            self._fail(typer.Exit(ExitCode.ERROR))
        elif worker.serving_since is None and (status > 0 or not worker.has_ever_served):
            self._fail(PerdureError(f"worker {worker.number} did not start: it {describe_exit(status)}"))
        else:
            if worker.serving_since is not None and now - worker.serving_since > _STEADY_SECONDS:
                worker.delay = _FIRST_DELAY_SECONDS
            log.error(
                "worker %d %s; it starts again in %g s", worker.number, describe_exit(status), worker.delay
            )
            worker.start_at, worker.delay = now + worker.delay, min(worker.delay * 2, _LONGEST_DELAY_SECONDS)

    def _forward_stops(self) -> None:
        processes = [worker.process for worker in self._workers if worker.process is not None]
        while self._stops_sent < self._stops_asked:
            drain_seconds = 0 if self._stops_sent else self._drain_seconds
            self._kill_at = min(self._kill_at, time.monotonic() + drain_seconds + _EXIT_SECONDS)
            self._stops_sent += 1
            for process in processes:
                with suppress(OSError):
                    process.socket.send(b".")

        if time.monotonic() > self._kill_at:
            for process in processes:
                process.kill()
