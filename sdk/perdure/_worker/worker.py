"""`Worker`: starts the worker's threads, passes each new task to a runner, and drains the worker when it stops."""

import asyncio
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack
from functools import partial
from typing import TYPE_CHECKING, Self

from perdure._app.app import App
from perdure._database.handler import TransactionHandler
from perdure._definitions import origin
from perdure._definitions.arguments import Duration, seconds, whole_number
from perdure._rpc.transport import Connection
from perdure._shared import limits, validation
from perdure._shared.auto_reset_event import AutoResetEvent
from perdure._shared.endpoints import Addresses, Endpoints, Tls
from perdure._shared.enums import CancelReason
from perdure._shared.errors import InvalidRequest
from perdure._shared.queues import is_served
from perdure._util.worker_log import log
from perdure._worker.attempt import Attempt, released
from perdure._worker.handlers.runner import HandlerRunner
from perdure._worker.handlers.watchdog import Watchdog
from perdure._worker.leases.backup_renewer import BackupRenewer
from perdure._worker.leases.leaser import Leaser
from perdure._worker.leases.renewer import Renewer
from perdure._worker.leases.reporter import Reporter
from perdure._worker.processes.call import call_in_process
from perdure._worker.processes.pool import ProcessPool
from perdure._worker.served_app import open_app
from perdure._worker.slots import Reservation, Slots
from perdure._worker.thread_pool import ThreadPool
from perdure._worker.worker_queues import WorkerQueues
from perdure._worker.workflows.local_runner import LocalRunner
from perdure._worker.workflows.runner import TurnRunner
from perdure._worker.workflows.turns import Turns
from perdure.v1.worker_service_pb2 import Task

if TYPE_CHECKING:
    from perdure._worker.database.jobs import DatabaseJobs

# Once the drain's deadline has passed, the worker waits `_STOP_SECONDS` for its cancelled handlers to stop.
# It then waits `_HAND_BACK_SECONDS` for the server to acknowledge the stages that it hands back.
_STOP_SECONDS = 1
_HAND_BACK_SECONDS = 2
_CHECK_INTERVAL_SECONDS = 0.005


class Worker:
    """Serves an app's handlers for the length of an `async with` block, on that block's event loop.

    The worker reconnects after a server restart, and installs no signal handlers. On exit it drains: it takes no
    new tasks, gives running handlers `drain_seconds` to finish, and hands the other stages back to the server.

    - `address`, `api_key` and `tls` are as in `Client`.
    - `queues` are the queues whose stages the worker takes, besides those with no queue. `"*"` is every queue.
    - `slots` is the most attempts that run at once.
    - `worker_id` is the name that views show. The default is the host's name and the process id.
    - `cached_workflows` is how many workflows stay in memory between their turns. Any other is replayed.
    """

    # Whether the server's clock stands still during an attempt, as it does in an `Environment`.
    _is_clock_stopped = False

    def __init__(
        self,
        app: App,
        address: Addresses | None = None,
        *,
        api_key: str | None = None,
        tls: Tls | None = None,
        queues: str | Iterable[str] = (),
        slots: int = 100,
        drain_seconds: Duration = 30,
        worker_id: str | None = None,
        cached_workflows: int = 2_000,
    ) -> None:
        self.id = worker_id or f"{socket.gethostname()}:{os.getpid()}"
        self._app = app
        self._drain_seconds = seconds(drain_seconds, "drain_seconds")

        validation.check_name(self.id, "worker_id")
        validation.check_seconds(self._drain_seconds, "drain_seconds", zero_allowed=True)
        if not 1 <= whole_number(slots, "slots") <= limits.LEASES_PER_CALL:
            raise InvalidRequest(f"slots must be from 1 to {limits.LEASES_PER_CALL}, not {slots}")

        endpoints = Endpoints(address, api_key, tls)
        self._connection = Connection(endpoints)
        self._backup_renewer = BackupRenewer(endpoints, self._connection)
        self._queues = WorkerQueues(self.id, queues)
        self._slots = Slots(slots, self.id)
        self._turns = Turns(max(whole_number(cached_workflows, "cached_workflows"), 0))
        self._threads = ThreadPool()
        self._stack = AsyncExitStack()
        self._database_jobs: DatabaseJobs | None = None
        self._entered = False
        self._drain_ends: float | None = None
        self._stop_asked = threading.Event()
        self._drained: Future[None] = Future()
        self._drained.set_running_or_notify_cancel()

    async def __aenter__(self) -> Self:
        if self._entered:
            raise RuntimeError("a Worker runs once; make a new one")
        self._entered = True

        handlers = self._app.handlers
        if not handlers:
            raise InvalidRequest("the app has no handlers: add one with @app.handler")
        versions = self._app._every_version()
        validation.check_count(len(versions), limits.HANDLERS_PER_WORKER, "handlers")

        processes = ProcessPool(self._app)
        async with AsyncExitStack() as stack:
            served = await open_app(self._app, stack)
            await processes.open(stack, is_lazy=self._is_clock_stopped)
            await self._start_database_jobs(stack)
            self._stack = stack.pop_all()

        for each in served.values():
            self._slots.offer(each.offer, each.handler.slots)
        for handler in versions.values():
            if handler is not handlers[handler.name]:
                self._slots.offer(handler._offer, None)
        code_id = origin.code_id([each._origin for each in versions.values()])
        self._slots.describe_worker(self._queues.listed, code_id)
        self._handler_runner = HandlerRunner(
            served,
            self._connection,
            self._slots,
            self._threads,
            partial(call_in_process, processes, self._connection),
            self._backup_renewer,
            self._on_stopped,
            self._queues.own,
            self._marker_owner,
        )
        self._turn_runner = TurnRunner(
            versions,
            self._connection,
            self._turns,
            self._threads,
            self._on_stopped,
            lambda *turn: self._local_runner.take_over(*turn),
        )
        self._watchdog = Watchdog(self._slots, self._handler_runner.running, self._on_stuck)

        self._reporter = Reporter(self._connection, self._slots, self._accept)
        # A transaction's step is never local. The server must know of the step before it commits, or it could say that
        # the step's idempotency key is spent.
        self._local_runner: LocalRunner = LocalRunner(
            {
                name: each
                for name, each in served.items()
                if is_served(each.offer.queue, self._queues.listed)
                and not isinstance(each.handler, TransactionHandler)
            },
            self._turns,
            self._slots,
            self._handler_runner.start,
            self._turn_runner.submit,
            self._reporter.on_outbox_change,
            is_clock_stopped=self._is_clock_stopped,
        )
        self._renewer = Renewer(self._connection, self._slots, self._check_health)
        self._leaser = Leaser(self._connection, self._slots, self._accept)
        self._reporting = _start_thread("reporter", partial(self._reporter.run, self._local_runner))
        self._renewing = _start_thread("renewer", self._renewer.run)
        self._leasing = _start_thread("leaser", self._leaser.run)
        _start_thread("drain", self._drain_when_asked)

        log.info("worker %s serves %s from %s", self.id, ", ".join(handlers), self._connection.address)
        return self

    async def __aexit__(self, *_: object) -> None:
        async with self._stack:
            self.stop()
            try:
                await asyncio.wrap_future(self._drained)
            except asyncio.CancelledError:
                self.stop(drain_seconds=0)
                await asyncio.wrap_future(self._drained)
                raise

    async def run(self) -> None:
        """Serve until `stop` is called, or this task is cancelled."""
        async with self:
            await asyncio.wrap_future(self._drained)

    def stop(self, drain_seconds: Duration | None = None) -> None:
        """Begin the drain, or shorten it, and return at once. Any thread or signal handler may call this."""
        grace = self._drain_seconds if drain_seconds is None else seconds(drain_seconds, "drain_seconds")
        ends = time.monotonic() + grace
        self._drain_ends = ends if self._drain_ends is None else min(ends, self._drain_ends)
        self._slots.is_closed = True
        if not self._stop_asked.is_set():
            self._stop_asked.set()

    async def _start_database_jobs(self, stack: AsyncExitStack) -> None:
        transactions = [each for each in self._app.handlers.values() if isinstance(each, TransactionHandler)]
        outboxes = self._app._every_outbox()
        if transactions or outboxes:
            from perdure._worker.database.jobs import DatabaseJobs

            jobs = DatabaseJobs(transactions, outboxes, self._connection, self._stop_asked.is_set)
            self._database_jobs = await stack.enter_async_context(jobs)

    async def _marker_owner(self) -> str:
        assert self._database_jobs is not None
        return await self._database_jobs.owner.id()

    def _accept(
        self, reservation: Reservation | None, tasks: Sequence[Task], acknowledged: Sequence[Attempt]
    ) -> AutoResetEvent:
        """Start the tasks that the server has sent, and free the slots of the attempts that it has acknowledged.

        The leaser and the reporter call this. The returned event is set once the event loop has begun the tasks.
        """
        attempts = [Attempt(task, self._reporter.on_outbox_change) for task in tasks]
        for attempt in attempts:
            if attempt.task.HasField("same_context"):
                attempt.context_source = tasks[attempt.task.same_context]
        self._slots.settle(reservation, granted=attempts, acknowledged=acknowledged)

        if self._slots.is_closed:
            while attempts:
                attempts.pop().finish(released())

        calls = [attempt for attempt in attempts if not attempt.task.HasField("turn")]
        self._backup_renewer.update(calls)
        begun = self._handler_runner.start(calls)
        self._turn_runner.start([attempt for attempt in attempts if attempt.task.HasField("turn")])
        return begun

    def _check_health(self) -> None:
        """Look for blocking, stuck or deadlocked code. The renewer's thread calls this several times a second."""
        self._turn_runner.check()
        self._watchdog.check()

    def _on_stopped(self, attempt: Attempt) -> None:
        """Free the slot of an attempt whose code has stopped, if the server has already acknowledged its result.

        Usually the acknowledgement comes later, and the slot is freed then, in `_accept`.
        """
        self._local_runner.note_stopped(attempt)
        if attempt.acknowledged:
            self._slots.settle(stopped=[attempt])
            self._backup_renewer.update()

    def _on_stuck(self, attempt: Attempt) -> None:
        """Called when a cancelled handler has not stopped in time. It does nothing, but `Environment` overrides it."""

    def _running_handlers(self) -> list[str]:
        """Return the names of the handlers that a drain would wait for."""
        attempts = self._slots.attempts()
        return sorted({each.handler for each in attempts if not each.stopped and not _needs_no_drain(each)})

    def _drain_when_asked(self) -> None:
        """Wait for `stop`, then drain and shut down. This has its own thread, since a handler may block the loop."""
        self._stop_asked.wait()
        try:
            self._drain()
        finally:
            self._reporter.stop()
            self._renewer.stop()
            self._renewing.join()
            self._connection.close()
            self._reporting.join()
            self._turns.close()
            self._backup_renewer.close()
            self._threads.close()
            self._handler_runner.close()
            self._drained.set_result(None)

    def _drain(self) -> None:
        self._local_runner.report_overdue(everything=True)
        self._leaser.stop()
        self._leasing.join()
        self._reporter.note_leasing_ended()

        if count := len(self._slots.attempts()):
            log.info("draining %d attempts", count)
        self._wait_for(_needs_no_drain, lambda: self._drain_ends or 0)

        for attempt in self._slots.attempts():
            attempt.interrupt(CancelReason.SHUTDOWN)
        stop_by = time.monotonic() + _STOP_SECONDS
        self._wait_for(lambda each: each.stopped, lambda: stop_by)

        # Hand the remaining stages back. The exception is a running handler that the server is waiting for: a
        # report would wrongly say that it has stopped, so its lease is left to expire.
        for attempt in self._slots.attempts():
            if attempt.is_awaited and not attempt.stopped:
                attempt.acknowledged = True
            else:
                attempt.hand_back()
        hand_back_by = time.monotonic() + _HAND_BACK_SECONDS
        self._wait_for(lambda each: each.acknowledged, lambda: hand_back_by)

    def _wait_for(self, is_done: Callable[[Attempt], bool], deadline: Callable[[], float]) -> None:
        while time.monotonic() < deadline() and not all(map(is_done, self._slots.attempts())):
            time.sleep(_CHECK_INTERVAL_SECONDS)


def _needs_no_drain(attempt: Attempt) -> bool:
    """Return whether the attempt is finished, or is stuck while the server is not waiting for it to stop."""
    return (attempt.acknowledged and attempt.stopped) or (attempt.is_stuck and not attempt.is_awaited)


def _start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"perdure-{name}", daemon=True)
    thread.start()
    return thread
