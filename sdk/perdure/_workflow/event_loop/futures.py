"""The futures and tasks of a workflow's event loop.

asyncio keeps futures in sets and iterates over them, so each future's hash is a number that it gets in order of
creation. The default hash comes from the object's address, and would give another order on replay.
"""

import asyncio
import sys
from collections.abc import Callable, Generator, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, Protocol

from perdure._workflow.event_loop import task_groups
from perdure._workflow.event_loop.scopes import Scope

_AsyncioGatherFuture: Any = asyncio.tasks._GatheringFuture  # type: ignore[attr-defined]
# The name prefixes of the done-callbacks that may never use a task's result. The callbacks of `gather` and
# `shield` drop the result if they are cancelled first, and the loop's own callback never reads it.
_MAY_DROP_RESULTS = ("gather.", "shield.", "WorkflowLoop.")


class TaskListener(Protocol):
    """What a workflow's tasks report to its workflow instance."""

    @property
    def rules(self) -> int:
        """The version of the workflow rules that the history began with."""

    def on_task_cancel(self, *, is_late: bool) -> None:
        """The code has cancelled a task.

        `is_late` means that the task had already ended, with a result that may be a signal.
        """

    def on_error_retrieved(self, future: "asyncio.Future[Any]") -> None:
        """The code is about to read the error of a failed task or gather for the first time."""


# Workflows never call the abstract methods that the loop leaves out, so the type checker is not shown them.
if TYPE_CHECKING:
    _AbstractEventLoop = Any
else:
    _AbstractEventLoop = asyncio.AbstractEventLoop


class NumberingLoop(_AbstractEventLoop):  # type: ignore[misc]
    """The part of `WorkflowLoop` that its futures and tasks use."""

    # Gives each future, task and step a number, in order of creation.
    numbers: Iterator[int]
    workflow_instance: TaskListener


class NumberedFuture(asyncio.Future[Any]):
    def __init__(self, loop: NumberingLoop) -> None:
        self._number = next(loop.numbers)
        super().__init__(loop=loop)

    def __hash__(self) -> int:
        return self._number


class StepFuture(NumberedFuture):
    """The future that a step awaits. Cancelling it asks the server to cancel the step.

    With `waits_for_stop`, the future stays pending after a cancel until the handler's attempt has stopped, so that
    compensation does not overlap with the work that it undoes.
    """

    def __init__(
        self, loop: NumberingLoop, request_cancel: Callable[[], None], *, waits_for_stop: bool, rules: int
    ) -> None:
        super().__init__(loop)
        self._request_cancel = request_cancel
        self._waits_for_stop = waits_for_stop
        # A second cancel ends the wait at once, because anyio cancels a task again and again until its await ends.
        self._yields_to_second_cancel = rules > 1
        self._message: Any = None
        self.is_cancel_requested = False

    def cancel(self, msg: Any = None) -> bool:
        if self.done():
            return False
        if not self.is_cancel_requested:
            self.is_cancel_requested, self._message = True, msg
            self._request_cancel()
        elif self._yields_to_second_cancel:
            self._message = msg or self._message
            return self.end_cancelled()
        return self._waits_for_stop or self.end_cancelled()

    def end_cancelled(self) -> bool:
        return super().cancel(self._message)


class Timer(asyncio.TimerHandle):
    """The handle of a sleep or a timeout. `on_cancel` cancels its step, and is None once the timer has fired."""

    on_cancel: Callable[[], None] | None = None


class WorkflowTask(asyncio.Task[Any]):
    """A task that records whether any code has seen its result.

    If the result is a signal that no code sees, the signal is returned to the server. See
    `unobserved_signals`.
    """

    # The number of a step whose output may contain a signal, and which the task may be returning as its own
    # result. It is set when such a step ends, and cleared by `WorkflowLoop.note_effect`.
    forwarded_step: int | None = None
    # Code has read the result, has seen that the task is done, or has a callback that will use the result.
    is_observed = False
    # The code cancelled the task after it had ended.
    was_cancelled_late = False
    # The task's signal was returned to the server, so the task must look cancelled from now on.
    has_lost_result = False

    def __init__(self, coroutine: Any, loop: NumberingLoop, scope: Scope, **options: Any) -> None:
        self._number = next(loop.numbers)
        self.scope = scope
        super().__init__(coroutine, loop=loop, **options)
        self._log_destroy_pending = False

    def __hash__(self) -> int:
        return self._number

    def note_forwarding(self, step: int) -> None:
        self.forwarded_step = step
        listeners = (getattr(callback, "__qualname__", "") for callback, _ in self._callbacks or ())
        self.is_observed = not all(name.startswith(_MAY_DROP_RESULTS) for name in listeners)

    def done(self) -> bool:
        is_done = super().done()
        self.is_observed |= is_done
        return is_done

    def cancelled(self) -> bool:
        return self.has_lost_result or super().cancelled()

    def result(self) -> Any:
        self._observe()
        return super().result()

    def exception(self) -> BaseException | None:
        # A gather that has already ended asks for its other tasks' errors only to silence them. That does not count
        # as retrieving them.
        caller = sys._getframe(1)
        if self._exception is not None and caller.f_code.co_qualname.startswith("gather."):
            gathers = (each for each in caller.f_locals.values() if isinstance(each, GatherFuture))
            if any(each.done() for each in gathers):
                return self._exception
        _note_retrieved(self)
        return super().exception()

    def __await__(self) -> Generator[Any, None, Any]:
        if super().done():
            self._observe()
        return super().__await__()

    def cancel(self, msg: Any = None) -> bool:
        if (group := self._group_in(sys._getframe(1))) is not None and task_groups.drops_cancel(group, self):
            return False
        loop: Any = self.get_loop()
        is_late = super().done() and self.forwarded_step is not None
        self.was_cancelled_late |= is_late
        loop.workflow_instance.on_task_cancel(is_late=is_late)
        return super().cancel(msg)

    def cancelling(self) -> int:
        # From Python 3.13, a `TaskGroup` that fails while its task is being cancelled cancels that task again, which
        # would cut the task's compensation short.
        return super().cancelling() if self._group_in(sys._getframe(1)) is None else 0

    def _group_in(self, caller: FrameType) -> Any:
        """Return the `TaskGroup` that is calling, if any. Histories of the first release keep asyncio's own rules."""
        loop: Any = self.get_loop()
        return task_groups.calling_group(caller) if loop.workflow_instance.rules > 1 else None

    def _observe(self) -> None:
        if self.has_lost_result:
            raise asyncio.CancelledError
        self.is_observed = True
        _note_retrieved(self)


class GatherFuture(_AsyncioGatherFuture):  # type: ignore[misc]
    """The future that `asyncio.gather` returns in a workflow.

    Its hash is that of its first child. Taking a number of its own would shift the numbers of later futures,
    and old histories would then replay in another order.
    """

    def __hash__(self) -> int:
        return hash(self._children[0])

    def __await__(self) -> Any:
        _note_retrieved(self)
        return super().__await__()


def _note_retrieved(future: Any) -> None:
    """Tell the listener if this is the first time that code retrieves the future's error.

    asyncio keeps `_log_traceback` true for as long as a future has an error that nobody has retrieved.
    """
    if future._log_traceback:
        future.get_loop().workflow_instance.on_error_retrieved(future)


def _init_gather_future(
    self: Any, children: Any, *, loop: Any, _init: Any = _AsyncioGatherFuture.__init__
) -> None:
    """Replaces the constructor of asyncio's gather future, since `gather` does not ask the loop to make its future."""
    _init(self, children, loop=loop)
    if watch := getattr(loop, "watch_gather", None):
        self.__class__ = GatherFuture
        watch(self)


_AsyncioGatherFuture.__init__ = _init_gather_future
