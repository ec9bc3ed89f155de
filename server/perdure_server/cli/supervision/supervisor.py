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
class _Seat:
    """The place of one worker, and of each worker that replaces it."""

    number: int
    start_at: float
    process: KeptProcess | None = None
    # When the present worker began to serve, or None if it has not.
    serving_since: float | None = None
    has_ever_served: bool = False
    delay: float = _FIRST_DELAY_SECONDS


def supervise(count: int, drain_seconds: float, *, json_logs: bool) -> None:
    log_to_stderr(as_json=json_logs)
    _Supervisor(count, drain_seconds).run()


class _Supervisor:
    def __init__(self, count: int, drain_seconds: float) -> None:
        # The others start once the first is serving, so that an app which can't be loaded says so only once.
        self._seats = [_Seat(number, 0 if number == 1 else inf) for number in range(1, count + 1)]
        self._drain_seconds = drain_seconds
        self._selector = selectors.DefaultSelector()
        self._stops_asked = self._stops_sent = 0
        self._kill_at = inf
        self._failure: Exception | None = None

    def run(self) -> None:
        on_stop_signal(self._ask_to_stop)
        while not self._stops_asked or self._selector.get_map():
            for seat in self._seats:
                if seat.process is None and not self._stops_asked and time.monotonic() >= seat.start_at:
                    self._start(seat)
            for key, _ in self._selector.select(_TICK_SECONDS):
                self._hear_from(key.data)
            self._pass_on_stops()
        if self._failure is not None:
            raise self._failure

    def _ask_to_stop(self) -> None:
        self._stops_asked += 1

    def _fail(self, failure: Exception) -> None:
        self._failure = failure
        self._stops_asked = self._stops_asked or 1

    def _start(self, seat: _Seat) -> None:
        try:
            seat.process, seat.serving_since = KeptProcess(_PROGRAM, [str(seat.number), *sys.argv]), None
        except OSError as error:
            self._fail(PerdureError(f"cannot start worker {seat.number}: {error}"))
        else:
            self._selector.register(seat.process.socket, selectors.EVENT_READ, seat)

    def _hear_from(self, seat: _Seat) -> None:
        assert seat.process is not None
        with suppress(ConnectionError):
            if seat.process.socket.recv(1):
                seat.serving_since, seat.has_ever_served = time.monotonic(), True
                for other in self._seats:
                    if other.start_at == inf:
                        other.start_at = 0
                return

        process, seat.process = seat.process, None
        self._selector.unregister(process.socket)
        process.socket.close()
        process.wait_briefly(_EXIT_SECONDS)
        process.kill()
        status = process.wait()
        if not self._stops_asked:
            self._replace(seat, status)

    def _replace(self, seat: _Seat, status: int) -> None:
        now = time.monotonic()
        if seat.serving_since is None and status == ExitCode.ERROR:
            # The worker has printed the reason.
            self._fail(typer.Exit(ExitCode.ERROR))
        elif seat.serving_since is None and (status > 0 or not seat.has_ever_served):
            self._fail(PerdureError(f"worker {seat.number} did not start: it {describe_exit(status)}"))
        else:
            if seat.serving_since is not None and now - seat.serving_since > _STEADY_SECONDS:
                seat.delay = _FIRST_DELAY_SECONDS
            log.error("worker %d %s; it starts again in %g s", seat.number, describe_exit(status), seat.delay)
            seat.start_at, seat.delay = now + seat.delay, min(seat.delay * 2, _LONGEST_DELAY_SECONDS)

    def _pass_on_stops(self) -> None:
        processes = [seat.process for seat in self._seats if seat.process is not None]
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
