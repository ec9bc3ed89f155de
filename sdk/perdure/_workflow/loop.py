"""An event loop with no clock and no I/O, on which the same input always gives the same order."""

import asyncio
import contextvars
import itertools
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

from perdure._enums import ErrorCode
from perdure._errors import Failure, PerdureError
from perdure._workflow.ordering import AsCompletedOrder

if TYPE_CHECKING:
    from perdure._workflow.execution import Execution

_FORBIDDEN = {
    "the network": "getaddrinfo getnameinfo create_connection create_server create_unix_connection create_unix_server "
    "create_datagram_endpoint connect_accepted_socket start_tls sendfile sock_recv sock_recv_into sock_recvfrom "
    "sock_recvfrom_into sock_sendall sock_sendto sock_connect sock_accept sock_sendfile add_reader add_writer",
    "threads": "run_in_executor call_soon_threadsafe",
    "subprocesses": "subprocess_exec subprocess_shell connect_read_pipe connect_write_pipe add_signal_handler",
}


class _OutsideWorkflow(PerdureError, AttributeError):
    """An `AttributeError` too, so that tools which look over the `workflow` object pass by its properties."""


def current(what: str, hint: str = "") -> "Execution":
    """The execution whose code is running. `what` is for the error if there is none."""
    loop = asyncio._get_running_loop()
    if not isinstance(loop, WorkflowLoop):
        raise _OutsideWorkflow(f"{what} works only inside an @app.workflow{hint}")
    return loop.execution


def refuse_in_workflow(what: str) -> None:
    if isinstance(asyncio._get_running_loop(), WorkflowLoop):
        _refuse(what)


def _refuse(what: str) -> NoReturn:
    raise Failure(
        f"a workflow cannot use {what}, because its code is replayed; do that in an @app.handler, and await it",
        code=ErrorCode.INVALID_STATE,
    )


# asyncio keeps futures in sets and goes through them, so their hashes must not depend on their addresses.
class NumberedFuture(asyncio.Future[Any]):
    def __init__(self, loop: "WorkflowLoop") -> None:
        self._number = next(loop.numbers)
        super().__init__(loop=loop)

    def __hash__(self) -> int:
        return self._number


class _NumberedTask(asyncio.Task[Any]):
    def __init__(self, coroutine: Any, loop: "WorkflowLoop", **options: Any) -> None:
        self._number = next(loop.numbers)
        super().__init__(coroutine, loop=loop, **options)
        self._log_destroy_pending = False

    def __hash__(self) -> int:
        return self._number


class StepFuture(NumberedFuture):
    """The await on a handler's step does not end when it is cancelled, but when its attempt has stopped."""

    def __init__(self, loop: "WorkflowLoop", give_up: Callable[[], None], *, waits_for_stop: bool) -> None:
        super().__init__(loop)
        self._give_up = give_up
        self._waits_for_stop = waits_for_stop
        self._message: Any = None
        self.is_given_up = False

    def cancel(self, msg: Any = None) -> bool:
        if self.done():
            return False
        if not self.is_given_up:
            self.is_given_up, self._message = True, msg
            self._give_up()
        return self._waits_for_stop or self.end_cancelled()

    def end_cancelled(self) -> bool:
        return super().cancel(self._message)


class Timer(asyncio.TimerHandle):
    on_cancel: Callable[[], None] | None = None


# The methods that are left out are either refused below or never called, so the type checker is not shown them.
if TYPE_CHECKING:
    _Loop = Any
else:
    _Loop = asyncio.AbstractEventLoop


class WorkflowLoop(_Loop):  # type: ignore[misc]
    def __init__(self, execution: "Execution") -> None:
        self.execution = execution
        self.numbers = itertools.count(1)
        # Held strongly: one that was collected would run its `finally` in the middle of other code.
        self.tasks: dict[asyncio.Task[Any], None] = {}
        self._generators: list[Any] = []
        self._prune_at = 16
        self._ready: deque[asyncio.Handle] = deque()
        self._as_completed = AsCompletedOrder()
        self._misordered: list[tuple[Any, asyncio.Handle]] = []

    def run_until_idle(self) -> None:
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(firstiter=self._hold_generator, finalizer=None)
        asyncio._set_running_loop(self)
        try:
            while self._ready and not self.execution.is_broken:
                handle = self._ready.popleft()
                if not handle.cancelled():
                    # These two escape a task, but it has kept them as its exception like any other.
                    with suppress(SystemExit, KeyboardInterrupt):
                        handle._run()
                if self._misordered:
                    self._restore_order()
        finally:
            asyncio._set_running_loop(None)
            sys.set_asyncgen_hooks(*hooks)

    def close_generators(self) -> None:
        """Make tasks that finish the async generators which the code left half way."""
        generators, self._generators = self._generators, []
        for generator in generators:
            if generator.ag_frame is not None:
                self.create_task(_close(generator))

    def _hold_generator(self, generator: Any) -> None:
        if len(self._generators) >= self._prune_at:
            self._generators = [each for each in self._generators if each.ag_frame is not None]
            self._prune_at = 2 * len(self._generators) + 16
        self._generators.append(generator)

    def fire(self, timer: Timer) -> None:
        timer.on_cancel = None
        self._ready.append(timer)

    def time(self) -> float:
        return self.execution.elapsed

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
        self.execution.start_timer(timer, round(delay, 6))
        return timer

    def call_at(
        self, when: float, callback: Any, *args: Any, context: contextvars.Context | None = None
    ) -> Timer:
        return self.call_later(when - self.time(), callback, *args, context=context)

    def _timer_handle_cancelled(self, timer: Timer) -> None:
        if timer.on_cancel is not None:
            timer.on_cancel()

    def create_future(self) -> "asyncio.Future[Any]":
        return NumberedFuture(self)

    def create_task(self, coro: Any, **options: Any) -> "asyncio.Task[Any]":
        task = _NumberedTask(coro, self, name=options.get("name"), context=options.get("context"))
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop)

        if (place := self._as_completed.key(coro, sys._getframe(1))) is not None:
            self._misordered.append((place, self._ready[-1]))
        return task

    def _restore_order(self) -> None:
        """Start the tasks that `as_completed` has just made in the order of its argument."""
        in_order = iter([handle for _, handle in sorted(self._misordered, key=lambda each: each[0])])
        moved = {id(handle) for _, handle in self._misordered}
        self._ready = deque(next(in_order) if id(handle) in moved else handle for handle in self._ready)
        self._misordered, self._as_completed = [], AsCompletedOrder()

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        # This is also called when a task is collected, which can be anywhere.
        if asyncio._get_running_loop() is self:
            self.execution.log.error(context["message"], exc_info=context.get("exception"))

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False


async def _close(generator: Any) -> None:
    with suppress(Exception):
        await generator.aclose()


for _what, _methods in _FORBIDDEN.items():
    for _method in _methods.split():
        setattr(WorkflowLoop, _method, lambda *_, what=_what, **__: _refuse(what))
