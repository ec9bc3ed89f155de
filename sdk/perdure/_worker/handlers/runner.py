"""Runs the attempts of handlers on the worker's event loop, and turns each one's outcome into a result."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial

from perdure._context.context import Context
from perdure._database.handler import TransactionHandler
from perdure._rpc.transport import Connection
from perdure._shared.auto_reset_event import AutoResetEvent
from perdure._util import tracing
from perdure._util.worker_log import log
from perdure._worker import outcomes
from perdure._worker.attempt import Attempt, released
from perdure._worker.handlers.blobs import serve_blobs
from perdure._worker.handlers.middleware import MiddlewareChain
from perdure._worker.handlers.thread_bridge import ThreadBridge
from perdure._worker.leases.backup_renewer import BackupRenewer
from perdure._worker.leases.renewer import allow_for_pause
from perdure._worker.leases.task_pages import read_task_page
from perdure._worker.served_app import ServedHandler
from perdure._worker.slots import Slots
from perdure._worker.thread_pool import ThreadPool
from perdure.v1 import worker_service_pb2 as wire
from perdure.v1.web_service_pb2 import SignUrlRequest

# If SIGINT or SIGTERM killed a handler's subprocess, the worker waits this long to see whether it got the
# same signal and is draining. If so, the stage is handed back instead of failing.
_SIGNAL_SECONDS = 1
_CALL_SECONDS = 30


class HandlerRunner:
    """Runs each attempt of a handler as one task on the worker's event loop."""

    def __init__(
        self,
        served: Mapping[str, ServedHandler],
        connection: Connection,
        slots: Slots,
        threads: ThreadPool,
        call_in_process: Callable[[Context], wire.Result],
        backup_renewer: BackupRenewer,
        on_stopped: Callable[[Attempt], None],
        worker_queue: str,
        marker_owner: Callable[[], Awaitable[str]],
    ) -> None:
        self._marker_owner = marker_owner
        self._worker_queue = worker_queue
        self._loop = asyncio.get_running_loop()
        self._served = served
        self._connection = connection
        self._slots = slots
        self._threads = threads
        self._call_in_process = call_in_process
        self._backup_renewer = backup_renewer
        self._on_stopped = on_stopped
        # The attempt of each running asyncio task. Only the event loop changes this dict, but the watchdog
        # reads it from the renewer's thread.
        self.running: dict[asyncio.Task[None], Attempt] = {}

    def start(self, attempts: Sequence[Attempt]) -> AutoResetEvent:
        """Start the attempts, from any thread. The returned event is set once the event loop has begun them."""
        begun = AutoResetEvent()

        def create_tasks() -> None:
            for attempt in attempts:
                task = self._loop.create_task(self._run(attempt), name=f"perdure:{attempt.handler}")
                self.running[task] = attempt
                task.add_done_callback(self._task_ended)
                attempt.token._listen(partial(self._loop.call_soon_threadsafe, task.cancel))
            self._loop.call_soon(begun.set)

        if attempts:
            self._loop.call_soon_threadsafe(create_tasks)
        else:
            begun.set()
        return begun

    def close(self) -> None:
        """Cancel the tasks that still wait for a thread, so that they don't keep the event loop from closing."""
        for task in list(self.running):
            with contextlib.suppress(RuntimeError):  # The event loop has closed.
                self._loop.call_soon_threadsafe(task.cancel)

    async def _run(self, attempt: Attempt) -> None:
        began_at = time.monotonic()
        with tracing.attempt_span(attempt.task) as span:
            result = await self._result_of(attempt)
            tracing.note_result(span, result)
        # Check for a pause of the worker here too, since the attempt may end before the renewer's next check.
        allow_for_pause(attempt, now := time.monotonic())
        attempt.busy_seconds = now - began_at
        attempt.finish(result)

    async def _result_of(self, attempt: Attempt) -> wire.Result:
        served = self._served[attempt.handler]
        read_outputs = partial(self._read_outputs, attempt)
        context = Context(
            attempt.task,
            attempt.outbox,
            attempt.token,
            served.state,
            read_outputs,
            self._sign_url,
            attempt.context_source,
        )
        context.worker_queue = self._worker_queue
        serve_blobs(self._connection.blobs, context.run_id, attempt.token)
        bridge = ThreadBridge(attempt, self._threads, self._loop)

        try:
            if attempt.task.lost_leases:
                await bridge.run_on_thread(lambda _: self._backup_renewer.check(attempt))
            if isinstance(served.handler, TransactionHandler):
                context._owner = await self._marker_owner()
            attempt.token.raise_if_cancelled()
            if served.handler.process:
                return await bridge.run_on_thread(lambda _: self._call_in_process(context))
            output = await MiddlewareChain(served, context, bridge).from_loop()
            return outcomes.success(output, served.handler._signature.output, context)
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError | GeneratorExit) and _is_cancelled_from_outside():
                raise
            return await self._result_of_error(error, context)
        finally:
            context._mask_secrets()

    async def _result_of_error(self, error: BaseException, context: Context) -> wire.Result:
        """Return a failure, or hand the stage back if the handler crashed while the worker was draining.

        The signal that stops a worker often kills its handlers' subprocesses too, which is not the handlers' fault.
        """
        if outcomes.is_subprocess_stopped_by_signal(error) and not self._slots.is_closed:
            await asyncio.sleep(_SIGNAL_SECONDS)

        if self._slots.is_closed and outcomes.is_unexpected(error):
            context.log.warning(
                "handed back, because this was raised while the worker drained", exc_info=error
            )
            result, what = released(), "was handed back after"
        else:
            result, what = outcomes.failure(error, context), "failed with"

        if not context.cancellation.cancelled:
            # The error's message may contain a secret, so it goes only to the server, and not to this log.
            log.info("stage %r of run %s %s %s", context.stage, context.run_id, what, outcomes.name_of(error))
        return result

    def _task_ended(self, task: "asyncio.Task[None]") -> None:
        attempt = self.running.pop(task)
        if task.cancelled() or task.exception():
            attempt.finish_without_result()
        self._on_stopped(attempt)

    def _sign_url(self, request: SignUrlRequest) -> str:
        url: str = self._connection.call("SignUrl", request, _CALL_SECONDS).url
        return url

    def _read_outputs(self, attempt: Attempt, page_token: str) -> wire.ReadTaskResponse:
        return read_task_page(self._connection, attempt, wire.ReadTaskRequest(page_token=page_token))


def _is_cancelled_from_outside() -> bool:
    """Return whether this task was cancelled. If not, the handler raised `CancelledError` itself, and has failed."""
    try:
        task = asyncio.current_task()
    except RuntimeError:
        return True
    return task is None or task.cancelling() > 0
