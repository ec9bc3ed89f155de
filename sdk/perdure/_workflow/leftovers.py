"""Tasks that have ended while no code was looking: their errors must not pass in silence, nor their signals be lost."""

import asyncio
import logging
from typing import TYPE_CHECKING, Any

from perdure._workflow import errors
from perdure._workflow.futures import WorkflowTask
from perdure._workflow.scopes import Scope

if TYPE_CHECKING:
    from perdure._workflow.execution import Execution


class Leftovers:
    def __init__(self, execution: "Execution") -> None:
        self._execution = execution
        self._just_failed: list[asyncio.Future[Any]] = []
        # In order of failing. Some may have had their errors taken since.
        self._failed: list[asyncio.Future[Any]] = []
        self._unobserved: list[WorkflowTask] = []

    def note_end(self, future: "asyncio.Future[Any]", scope: Scope) -> None:
        error = future._exception
        if error is not None and not isinstance(error, asyncio.CancelledError):
            self._execution.origin_of(error, scope)
            if future is not self._execution.main:
                self._just_failed.append(future)
        elif isinstance(future, WorkflowTask) and future.passes_on is not None and not future.is_observed:
            is_step = hasattr(future.get_coro(), "call_number")
            if not future.cancelled() and (is_step or asyncio.Future.result(future) is not None):
                self._unobserved.append(future)

    def review(self) -> None:
        """The code is idle. Log the errors that it has not taken, and give back the signals that it has given up."""
        if self._just_failed:
            just_failed, self._just_failed = list(filter(_is_untaken, self._just_failed)), []
            self._failed += just_failed
            for error in (each._exception for each in just_failed):
                if error is not None and not errors.continuation(error):
                    level = logging.WARNING if errors.is_step_failure(error) else logging.ERROR
                    self._execution.log.log(
                        level, "a task raised, and no code has taken its error", exc_info=error
                    )

        # What the code does before it has taken an error is no reaction to that error.
        for error in self.untaken_errors() if self._failed else ():
            self._execution.origin_of(error).known_at = self._execution.act_count
        if self._unobserved:
            self.give_back_signals(only_cancelled=True)

    def untaken_errors(self) -> list[BaseException]:
        self._failed = list(filter(_is_untaken, self._failed))
        return [each._exception for each in self._failed if each._exception is not None]

    def give_back_signals(self, *, only_cancelled: bool) -> None:
        unobserved, self._unobserved = [task for task in self._unobserved if not task.is_observed], []
        for task in unobserved:
            if only_cancelled and not task.was_cancelled_late:
                self._unobserved.append(task)
            elif task.passes_on is not None:
                task.has_lost_result = True
                self._execution.give_up(task.passes_on)


def _is_untaken(future: "asyncio.Future[Any]") -> bool:
    """asyncio clears this flag when the error is raised by an await, or asked for."""
    return future._log_traceback
