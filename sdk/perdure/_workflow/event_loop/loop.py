"""An event loop with no real clock and no I/O, on which the same history always runs the code in the same order."""

import asyncio
import contextvars
import itertools
import sys
from collections import deque
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any, Protocol

from perdure._util import running_workflow
from perdure._workflow.event_loop import wait_for
from perdure._workflow.event_loop.as_completed import AsCompletedOrder
from perdure._workflow.event_loop.futures import (
    NumberedFuture,
    NumberingLoop,
    TaskListener,
    Timer,
    WorkflowTask,
)
from perdure._workflow.event_loop.queues import Queues
from perdure._workflow.event_loop.scopes import Scope

_SHIELD_CODE, _SLEEP_CODE = asyncio.shield.__code__, asyncio.sleep.__code__
_IGNORING_EXITS = suppress(SystemExit, KeyboardInterrupt)

# The methods of asyncio's loop that raise an error in a workflow, grouped by what they would use.
_FORBIDDEN = {
    "the network": "getaddrinfo getnameinfo create_connection create_server create_unix_connection create_unix_server "
    "create_datagram_endpoint connect_accepted_socket start_tls sendfile sock_recv sock_recv_into sock_recvfrom "
    "sock_recvfrom_into sock_sendall sock_sendto sock_connect sock_accept sock_sendfile add_reader add_writer",
    "threads": "run_in_executor call_soon_threadsafe",
    "subprocesses": "subprocess_exec subprocess_shell connect_read_pipe connect_write_pipe add_signal_handler",
}


class LoopListener(TaskListener, Protocol):
    """What the loop reports to its workflow instance. Each method is called in the middle of workflow code."""

    def on_timer(self, timer: Timer, delay: float, *, is_sleep: bool) -> None:
        """The code has started a timer, for `asyncio.sleep` or for a timeout."""

    def on_shield(self, scope: Scope) -> None:
        """The code has passed this scope's task to `asyncio.shield`."""

    def on_new_task(self, *, is_sleep: bool) -> None:
        """The running task is about to start another task, for a coroutine that is not a step."""

    def on_gather(self, gather: "asyncio.Future[Any]", caller: FrameType) -> None:
        """The code in the frame `caller` has called `asyncio.gather`."""

    def on_future_done(self, future: "asyncio.Future[Any]", scope: Scope) -> None:
        """A task or a gather has ended."""

    def on_callback_error(self, error: BaseException, scope: Scope) -> None:
        """A callback has raised an error, which no code can catch."""


class WorkflowLoop(NumberingLoop):
    """Runs callbacks in the order in which they were scheduled, until there are none left."""

    workflow_instance: LoopListener

    def __init__(self, workflow_instance: LoopListener) -> None:
        self.workflow_instance = workflow_instance
        # The loop's clock: the seconds from the history's first entry to the latest entry that the code has seen.
        self.elapsed = 0.0
        # Set whenever the code reads the time. The worker clears it.
        self.was_clock_read = False
        # Set from another thread when the code has run for too long without awaiting. No more callbacks then run.
        self.is_deadlocked = False
        # Set when the workflow stalls. No more callbacks then run.
        self.is_halted = False
        self.numbers = itertools.count(1)
        # The unfinished tasks. These references keep them alive, because a task that was garbage collected
        # would run its `finally` blocks in the middle of other code.
        self.tasks: dict[WorkflowTask, None] = {}
        # The unfinished tasks that `Ending` has not cancelled yet. It cancels them when the workflow's code ends.
        self.unstopped_tasks: dict[WorkflowTask, None] = {}
        # The scope of callbacks, which run in no task.
        self._root = Scope()
        self.queues = Queues()
        self._generators: list[Any] = []
        self._prune_at = 16
        self._ready: deque[asyncio.Handle] = deque()
        self._as_completed = AsCompletedOrder()
        # The tasks that `as_completed` has just made, each with its sort key and the callback that will start it.
        self._misordered: list[tuple[Any, asyncio.Handle, WorkflowTask]] = []

    def run_until_idle(self) -> None:
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(firstiter=self._hold_generator, finalizer=None)
        asyncio._set_running_loop(self)
        try:
            while self._ready and not self.is_halted and not self.is_deadlocked:
                handle = self._ready.popleft()
                if not handle.cancelled():
                    # asyncio lets these two exceptions escape from a task. They can be ignored here, because
                    # the task has also stored them as its error.
                    with _IGNORING_EXITS:
                        handle._run()
                if self._misordered:
                    self._restore_order()
        finally:
            asyncio._set_running_loop(None)
            sys.set_asyncgen_hooks(*hooks)

    def close_generators(self) -> list[WorkflowTask]:
        """Start and return tasks that close the async generators which the code left unfinished."""
        generators, self._generators = self._generators, []
        unfinished = (each for each in generators if each.ag_frame is not None and not each.ag_running)
        return [self.create_task(_close(generator)) for generator in unfinished]

    def _hold_generator(self, generator: Any) -> None:
        if len(self._generators) >= self._prune_at:
            self._generators = [each for each in self._generators if each.ag_frame is not None]
            self._prune_at = 2 * len(self._generators) + 16
        self._generators.append(generator)

    @property
    def current_task(self) -> WorkflowTask | None:
        task = asyncio.current_task(self)
        return task if isinstance(task, WorkflowTask) else None

    @property
    def scope(self) -> Scope:
        """The scope of the code that is running."""
        task = self.current_task
        return self._root if task is None else task.scope

    def note_effect(self) -> None:
        """Record that the running task has acted, so that any signal which it has received counts as used."""
        if (task := self.current_task) is not None:
            task.forwarded_step = None

    def fire(self, timer: Timer) -> None:
        """Schedule a timer's callback, because its time has come."""
        timer.on_cancel = None
        self._ready.append(timer)

    def time(self) -> float:
        self.was_clock_read = True
        return self.elapsed

    def call_soon(
        self, callback: Any, *args: Any, context: contextvars.Context | None = None
    ) -> asyncio.Handle:
        handle = asyncio.Handle(callback, args, self, context)
        self._ready.append(handle)
        return handle

    def call_later(
        self, delay: float, callback: Any, *args: Any, context: contextvars.Context | None = None
    ) -> Timer:
        timer = Timer(self.time() + delay, callback, args, self, context)
        self.workflow_instance.on_timer(
            timer, round(delay, 6), is_sleep=sys._getframe(1).f_code is _SLEEP_CODE
        )
        return timer

    def call_at(
        self, when: float, callback: Any, *args: Any, context: contextvars.Context | None = None
    ) -> Timer:
        return self.call_later(when - self.time(), callback, *args, context=context)

    def _timer_handle_cancelled(self, timer: Timer) -> None:
        if timer.on_cancel is not None:
            timer.on_cancel()

    def create_future(self) -> "asyncio.Future[Any]":
        # `asyncio.shield` has no hook. But it calls this method after making its task, so the caller's frame
        # reveals both the shield and the task.
        if (caller := sys._getframe(1)).f_code is _SHIELD_CODE:
            self._shield([each for each in caller.f_locals.values() if asyncio.isfuture(each)])
        return NumberedFuture(self)

    def _shield(self, unvisited: list[Any]) -> None:
        while unvisited:
            future = unvisited.pop()
            if isinstance(future, WorkflowTask):
                self.workflow_instance.on_shield(future.scope)
            unvisited += getattr(future, "_children", ())

    def create_task(self, coro: Any, **options: Any) -> WorkflowTask:
        parent = self.scope
        # Only a `Step` has `is_wait`. A step got its place (its id across reruns) and its clean-up flags when
        # it was made, so the task that runs it needs neither.
        if (is_wait := getattr(coro, "is_wait", None)) is not None:
            scope = Scope(parent)
        else:
            is_wait = getattr(coro, "cr_code", None) is _SLEEP_CODE
            self.workflow_instance.on_new_task(is_sleep=is_wait)
            scope = Scope(parent, parent.next_task_place())
        scope.is_bare_wait = is_wait

        task = WorkflowTask(coro, self, scope, name=options.get("name"), context=options.get("context"))
        self.tasks[task] = self.unstopped_tasks[task] = None
        task.add_done_callback(self._task_ended)

        if (order := self._as_completed.key(coro, sys._getframe(1))) is not None:
            self._misordered.append((order, self._ready[-1], task))
        return task

    def note_stopped(self, task: WorkflowTask) -> None:
        task.scope.was_stopped = True
        self.unstopped_tasks.pop(task, None)

    def _task_ended(self, task: Any) -> None:
        del self.tasks[task]
        self.unstopped_tasks.pop(task, None)
        self.workflow_instance.on_future_done(task, task.scope)

    def watch_gather(self, gather: "asyncio.Future[Any]") -> None:
        gather.add_done_callback(partial(self._gather_ended, self.scope))
        self.workflow_instance.on_gather(gather, sys._getframe(3))

    def _gather_ended(self, scope: Scope, gather: "asyncio.Future[Any]") -> None:
        self.workflow_instance.on_future_done(gather, scope)

    def _restore_order(self) -> None:
        """Reorder the tasks that `as_completed` has just made, and their `Scope.place`s, to match its argument."""
        in_order = sorted(self._misordered, key=lambda each: each[0])
        places = iter([task.scope.place for _, _, task in self._misordered if task.scope.place])
        for _, _, task in in_order:
            self.unstopped_tasks[task] = self.unstopped_tasks.pop(task)
            task.scope.place = task.scope.place and next(places)

        handles, moved = (handle for _, handle, _ in in_order), {id(handle) for _, handle, _ in in_order}
        self._ready = deque(next(handles) if id(handle) in moved else handle for handle in self._ready)
        self._misordered, self._as_completed = [], AsCompletedOrder()

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        # asyncio also calls this when a failed future is garbage collected, which can happen at any time. That case
        # is ignored, and only a callback's error is reported.
        if "handle" in context and "exception" in context:
            self.workflow_instance.on_callback_error(context["exception"], self._root)

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False


async def _close(generator: Any) -> None:
    await generator.aclose()


for _what, _methods in _FORBIDDEN.items():
    for _method in _methods.split():
        setattr(WorkflowLoop, _method, lambda *_, what=_what, **__: running_workflow.refuse(what))

wait_for.install()
