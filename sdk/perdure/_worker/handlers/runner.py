"""Runs handlers on the worker's event loop, and workflows' turns on threads."""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from perdure._context.context import Context
from perdure._rpc.transport import Connection
from perdure._shared.auto_reset_event import AutoResetEvent
from perdure._shared.enums import CancelReason
from perdure._shared.errors import Conflict, Unavailable
from perdure._util import tracing
from perdure._util.worker_log import log
from perdure._worker import outcomes
from perdure._worker.attempt import Attempt, released
from perdure._worker.handlers.middleware import Call
from perdure._worker.handlers.thread_bridge import Bridge
from perdure._worker.handlers.watchdog import Watchdog
from perdure._worker.leases.backup_renewer import Keeper
from perdure._worker.leases.renewer import allow_for_pause
from perdure._worker.served_app import Served
from perdure._worker.slots import Slots
from perdure._worker.thread_pool import Threads
from perdure._worker.workflows.turns import Turns
from perdure.v1 import worker_service_pb2 as wire

_READ_SECONDS = 10
_TURN_WAIT_SECONDS = 0.1
# How long the signal that ended a handler's subprocess may take to start the worker's drain too.
_SIGNAL_SECONDS = 1


class Runner:
    def __init__(
        self,
        served: Mapping[str, Served],
        connection: Connection,
        slots: Slots,
        turns: Turns,
        keeper: Keeper,
        on_stuck: Callable[[Attempt], None],
    ) -> None:
        self._turns = turns
        self.loop = asyncio.get_running_loop()
        self._threads = Threads()
        self._served = served
        self._connection = connection
        self._slots = slots
        self._keeper = keeper
        self._running: dict[asyncio.Task[None], Attempt] = {}
        self._waiting_turns: deque[Attempt] = deque()
        self._watchdog = Watchdog(slots, self._running, on_stuck)

    def begin(self, attempts: Sequence[Attempt]) -> AutoResetEvent:
        """From any thread. The bell rings once the loop has come to those that need it."""
        begun, for_loop = AutoResetEvent(), list[Attempt]()
        for attempt in attempts:
            (self._waiting_turns if attempt.task.HasField("turn") else for_loop).append(attempt)

        self._keeper.update(for_loop)

        def start() -> None:
            for attempt in for_loop:
                task = self.loop.create_task(self._run(attempt), name=f"perdure:{attempt.handler}")
                self._running[task] = attempt
                task.add_done_callback(self._task_ended)
                attempt.token._listen(partial(self.loop.call_soon_threadsafe, task.cancel))
            self.loop.call_soon(begun.set)

        if for_loop:
            self.loop.call_soon_threadsafe(start)
        else:
            begun.set()
        self._share_turns()
        return begun

    def look_for_trouble(self) -> None:
        """Call this several times a second, from a thread other than the loop's."""
        self._turns.look_for_hogs()
        for turn in self._waiting_turns.copy():
            if time.monotonic() > turn.received_at + _TURN_WAIT_SECONDS:
                self._share_turns()
        self._watchdog.look()

    def close(self) -> None:
        """End the tasks that still wait for a thread, so that they don't keep the loop from closing."""
        self._keeper.close()
        self._threads.close()
        for task in list(self._running):
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self.loop.call_soon_threadsafe(task.cancel)

    def _share_turns(self) -> None:
        """Turns are short, so one thread takes many. Another joins in when that one may be held up."""
        if self._waiting_turns:
            self._threads.start(self._take_turns)

    def _take_turns(self) -> None:
        while True:
            try:
                attempt = self._waiting_turns.popleft()
            except IndexError:
                return

            handler, attempt.thread = self._served[attempt.handler].handler, threading.get_ident()
            try:
                with tracing.attempt_span(attempt.task) as span:
                    result = self._turns.take(handler, attempt, partial(self._read, attempt))
                    tracing.note_result(span, result)
                attempt.finish(result)
            except BaseException:
                self._note_no_result(attempt)
            self._note_stopped(attempt)

    async def _run(self, attempt: Attempt) -> None:
        with tracing.attempt_span(attempt.task) as span:
            result = await self._result_of(attempt)
            tracing.note_result(span, result)
        # After a pause, the attempt may be over before the renewer's next turn.
        allow_for_pause(attempt, time.monotonic())
        attempt.finish(result)

    async def _result_of(self, attempt: Attempt) -> wire.Result:
        served = self._served[attempt.handler]
        read_outputs = partial(self._read_outputs, attempt)
        context = Context(
            attempt.task, attempt.outbox, attempt.token, served.state, read_outputs, attempt.context_source
        )

        bridge = Bridge(attempt, self._threads)

        try:
            if attempt.task.lost_leases:
                await bridge.run_on_thread(lambda _: self._keeper.check(attempt))
            attempt.token.raise_if_cancelled()
            output = await Call(served, context, bridge).from_loop()
            return outcomes.success(output, served.handler._signature.output, context)
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError | GeneratorExit) and _is_cancelled_from_outside():
                raise
            return await self._result_of_error(error, context)
        finally:
            context._mask_secrets()

    async def _result_of_error(self, error: BaseException, context: Context) -> wire.Result:
        """The signal that stops a worker often reaches its handlers' subprocesses too, which is not their failure."""
        if outcomes.tells_of_stop_signal(error) and not self._slots.is_closed:
            await asyncio.sleep(_SIGNAL_SECONDS)

        if self._slots.is_closed and outcomes.is_unexpected(error):
            context.log.warning(
                "handed back, because this was raised while the worker drained", exc_info=error
            )
            result, what = released(), "was handed back after"
        else:
            result, what = outcomes.failure(error, context), "failed with"

        if not context.cancellation.cancelled:
            # The message may hold a secret, so it goes to the server alone.
            log.info("stage %r of run %s %s %s", context.stage, context.run_id, what, type(error).__name__)
        return result

    def _task_ended(self, task: "asyncio.Task[None]") -> None:
        attempt = self._running.pop(task)
        if task.cancelled() or task.exception():
            self._note_no_result(attempt)
        self._note_stopped(attempt)

    def _note_no_result(self, attempt: Attempt) -> None:
        if attempt.token.cancelled:
            attempt.finish(released())
        else:
            # Not the handler's failure, but handing it back free of cost could go on for ever.
            log.warning(
                "the task of handler %r was ended from outside, so its lease will expire", attempt.handler
            )
            attempt.stopped = attempt.answered = True

    def _note_stopped(self, attempt: Attempt) -> None:
        """Usually its answer is still to come, and it is that which frees its slot."""
        if attempt.answered:
            self._slots.settle(stopped=[attempt])
            self._keeper.update()

    def _read_outputs(self, attempt: Attempt, page_token: str) -> wire.ReadTaskResponse:
        return self._read(attempt, wire.ReadTaskRequest(page_token=page_token))

    def _read(self, attempt: Attempt, request: wire.ReadTaskRequest) -> wire.ReadTaskResponse:
        request.lease_token = attempt.task.lease_token
        self._share_turns()
        while True:
            attempt.token.raise_if_cancelled()
            try:
                page: wire.ReadTaskResponse = self._connection.call("ReadTask", request, _READ_SECONDS)
            except Unavailable:
                continue
            except Conflict:
                attempt.interrupt(CancelReason.LEASE_LOST)
            else:
                return page


def _is_cancelled_from_outside() -> bool:
    """As against a `CancelledError` that the handler let out by itself, which is its failure."""
    try:
        task = asyncio.current_task()
    except RuntimeError:
        return True
    return task is None or task.cancelling() > 0
