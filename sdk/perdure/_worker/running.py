"""Runs handlers on the worker's event loop, and workflows' turns on threads."""

import asyncio
import copy
import inspect
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from perdure import _tracing as tracing
from perdure._app import App, Middleware
from perdure._bell import Bell
from perdure._enums import CancelReason
from perdure._errors import Conflict, Unavailable
from perdure._handler import Handler
from perdure._transport import Connection
from perdure._worker import outcomes
from perdure._worker.attempt import Attempt, released
from perdure._worker.context import Context
from perdure._worker.slots import Slots
from perdure._worker.threads import Threads
from perdure._worker.turns import Turns
from perdure.v1 import worker_service_pb2 as wire

log = logging.getLogger("perdure.worker")

_BLOCKED_SECONDS = 1
_READ_SECONDS = 10
_TURN_WAIT_SECONDS = 0.1


@dataclass(frozen=True)
class Served:
    """A handler, with what its app and the apps above that put around it."""

    handler: Handler[Any, Any]
    middleware: Sequence[Middleware]
    state: Any

    @property
    def offer(self) -> wire.HandlerOffer:
        offer = copy.copy(self.handler._offer)
        offer.input_only = not self.middleware and not self.handler._signature.takes_context
        return offer


async def open_app(app: App, stack: AsyncExitStack) -> dict[str, Served]:
    """Enter each lifespan once, outermost first."""
    for handler in app.handlers.values():
        # An annotation that can't be used should stop the worker now, not fail a stage later.
        _ = handler._signature.input, handler._signature.output

    states: dict[App, Any] = {}
    served: dict[str, Served] = {}
    for lineage in app._lineages():
        member = lineage[-1]
        if member not in states:
            lifespan = member._open_lifespan()
            inherited = states[lineage[-2]] if len(lineage) > 1 else None
            states[member] = inherited if lifespan is None else await stack.enter_async_context(lifespan)

        middleware = [each for owner in lineage for each in owner._middleware]
        for name, handler in member._handlers.items():
            served.setdefault(name, Served(handler, middleware, states[member]))
    return served


class Runner:
    def __init__(
        self, served: Mapping[str, Served], connection: Connection, slots: Slots, turns: Turns
    ) -> None:
        self._turns = turns
        self.loop = asyncio.get_running_loop()
        self.threads = Threads()
        self._served = served
        self._connection = connection
        self._slots = slots
        self._running: dict[asyncio.Task[None], Attempt] = {}
        self._waiting_turns: deque[Attempt] = deque()
        self._pinged_at: float | None = None
        self._warned: set[str] = set()

    def begin(self, attempts: Sequence[Attempt]) -> Bell:
        """From any thread. The bell rings once the loop has come to those that need it."""
        begun, for_loop = Bell(), list[Attempt]()
        for attempt in attempts:
            (self._waiting_turns if attempt.task.HasField("turn") else for_loop).append(attempt)

        def start() -> None:
            for attempt in for_loop:
                task = self.loop.create_task(self._run(attempt), name=f"perdure:{attempt.handler}")
                self._running[task] = attempt
                task.add_done_callback(self._task_ended)
                attempt.token._listen(partial(self.loop.call_soon_threadsafe, task.cancel))
            self.loop.call_soon(begun.ring)

        if for_loop:
            self.loop.call_soon_threadsafe(start)
        else:
            begun.ring()
        self._share_turns()
        return begun

    def look_for_blocking(self) -> None:
        """Called from another thread: warn, once for each, of handlers that keep the loop to themselves."""
        self._turns.look_for_hogs()
        for turn in self._waiting_turns.copy():
            if time.monotonic() > turn.received_at + _TURN_WAIT_SECONDS:
                self._share_turns()

        pinged_at = self._pinged_at
        if pinged_at is None:
            self._pinged_at = time.monotonic()
            self.loop.call_soon_threadsafe(setattr, self, "_pinged_at", None)
            return

        task = asyncio.current_task(self.loop)
        attempt = self._running.get(task) if task else None
        if attempt is None or attempt.handler in self._warned:
            return

        blocked_for = time.monotonic() - max(pinged_at, attempt.received_at)
        if blocked_for > min(_BLOCKED_SECONDS, attempt.task.lease_seconds):
            self._warned.add(attempt.handler)
            log.warning(
                "async handler %r is blocking the event loop, which holds up every other handler; "
                "await its slow calls, or make it a plain def so that it runs on a thread",
                attempt.handler,
            )

    def _share_turns(self) -> None:
        """Turns are short, so one thread takes many. Another joins in when that one may be held up."""
        if self._waiting_turns:
            self.threads.start(self._take_turns)

    def _take_turns(self) -> None:
        while True:
            try:
                attempt = self._waiting_turns.popleft()
            except IndexError:
                return

            handler = self._served[attempt.handler].handler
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
        attempt.finish(result)

    async def _result_of(self, attempt: Attempt) -> wire.Result:
        served = self._served[attempt.handler]
        read_outputs = partial(self._read_outputs, attempt)
        context = Context(
            attempt.task, attempt.outbox, attempt.token, served.state, read_outputs, attempt.context_source
        )

        call: Callable[[], Awaitable[Any]] = partial(self._call, served.handler, attempt.task, context)
        for middleware in reversed(served.middleware):
            call = partial(middleware, context, call)

        try:
            attempt.token.raise_if_cancelled()
            result = outcomes.success(await call(), served.handler._signature.output, context)
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError | GeneratorExit) and _is_cancelled_from_outside():
                raise
            result = outcomes.failure(error, context)
            if not attempt.token.cancelled:
                # The message may hold a secret, so it goes to the server alone.
                log.info(
                    "stage %r of run %s failed with %s", context.stage, context.run_id, type(error).__name__
                )
        finally:
            context._mask_secrets()
        return result

    async def _call(self, handler: Handler[Any, Any], task: wire.Task, context: Context) -> Any:
        signature = handler._signature
        args, kwargs = signature.bind(task.input_json, context, task.input_hints)

        if signature.is_async:
            if signature.takes_context and task.next_page_token:
                await self.threads.run(context._sources().prefetch)
            return await handler.fn(*args, **kwargs)

        output = await self.threads.run(partial(handler.fn, *args, **kwargs))
        # A decorator can make an async function look like a plain one.
        return await output if inspect.iscoroutine(output) else output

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
