"""Tasks that have ended while no code was looking: their errors must not pass in silence, nor their signals be lost."""

import asyncio
import logging
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from perdure._workflow.event_loop.futures import WorkflowTask
from perdure._workflow.event_loop.scopes import Scope
from perdure._workflow.failures import errors

if TYPE_CHECKING:
    from perdure._workflow.instance import Execution


class Leftovers:
    def __init__(self, execution: "Execution") -> None:
        self._execution = execution
        self._just_failed: list[asyncio.Future[Any]] = []
        # In order of failing. Some may have had their errors taken since.
        self._failed: deque[asyncio.Future[Any]] = deque()
        # What a task raised in order to continue as new.
        self.continuation: BaseException | None = None
        self._unobserved: list[WorkflowTask] = []
        self._was_any_cancelled_late = False

    def note_end(self, future: "asyncio.Future[Any]", scope: Scope) -> None:
        error = future._exception
        if error is not None and not isinstance(error, asyncio.CancelledError):
            self._execution.reactions.origin_of(error, scope).note_end_of(scope)
            if future is self._execution.main:
                return
            if errors.continuation(error):
                self.continuation = self.continuation or error
            else:
                self._just_failed.append(future)
        elif isinstance(future, WorkflowTask) and future.passes_on is not None and not future.is_observed:
            is_step = hasattr(future.get_coro(), "call_number")
            if not future.cancelled() and (is_step or asyncio.Future.result(future) is not None):
                self._unobserved.append(future)

    def note_error(self, error: BaseException, scope: Scope) -> None:
        """For an error that no code can take, such as a callback's."""
        failed: asyncio.Future[Any] = asyncio.Future(loop=self._execution.loop)
        failed.set_exception(error)
        self.note_end(failed, scope)

    def review(self) -> None:
        """The code is idle. Log the errors that it has not taken, and give back the signals that it has given up."""
        if self._just_failed:
            just_failed, self._just_failed = list(filter(_is_untaken, self._just_failed)), []
            self._failed += just_failed
            for error in _errors_of(just_failed):
                level = logging.WARNING if errors.is_step_failure(error) else logging.ERROR
                self._execution.log.log(level, "no code has taken this error", exc_info=error)
        if self._was_any_cancelled_late:
            self.give_back_signals(only_cancelled=True)

    def note_taking(self, future: "asyncio.Future[Any]") -> None:
        """Code asks an ended future for its outcome."""
        if _is_untaken(future) and future._exception is not None:
            self._execution.reactions.note_taking(future._exception)

    def note_late_cancel(self) -> None:
        self._was_any_cancelled_late = True

    def untaken_errors(self) -> Iterator[BaseException]:
        while self._failed and not _is_untaken(self._failed[0]):
            self._failed.popleft()
        return _errors_of(filter(_is_untaken, self._failed))

    def give_back_signals(self, *, only_cancelled: bool) -> None:
        self._was_any_cancelled_late = False
        unobserved, self._unobserved = [task for task in self._unobserved if not task.is_observed], []
        for task in unobserved:
            if only_cancelled and not task.was_cancelled_late:
                self._unobserved.append(task)
            elif task.passes_on is not None:
                task.has_lost_result = True
                self._execution.open_steps.give_up(task.passes_on)


def _errors_of(futures: Iterable["asyncio.Future[Any]"]) -> Iterator[BaseException]:
    return (each._exception for each in futures if each._exception is not None)


def _is_untaken(future: "asyncio.Future[Any]") -> bool:
    """asyncio clears this flag when the error is raised by an await, or asked for."""
    return future._log_traceback
