"""Keeps the errors of background tasks that no code has retrieved, so that they are logged and can fail the
workflow.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from perdure._workflow.event_loop.scopes import Scope
from perdure._workflow.failures import errors
from perdure._workflow.failures.compensation import CompensationTracker
from perdure._workflow.state import WorkflowState


class UnhandledErrors:
    def __init__(self, state: WorkflowState, compensation: CompensationTracker) -> None:
        self._state = state
        self._compensation = compensation
        # The futures that have failed since the code was last idle.
        self._just_failed: list[asyncio.Future[Any]] = []
        # The futures whose errors were logged, in order of failing. The code may have retrieved some of them since.
        self._failed: deque[asyncio.Future[Any]] = deque()
        # The exception with which a background task asked to continue as new, if any.
        self.continuation: BaseException | None = None

    def note_end(self, future: "asyncio.Future[Any]", scope: Scope) -> bool:
        """Record the error of a task or gather that has ended. Return whether it had one, other than a cancel."""
        error = future._exception
        if error is None or isinstance(error, asyncio.CancelledError):
            return False

        self._compensation.origin_of(error, scope).note_end_of(scope)
        if future is not self._state.main:
            if errors.continuation(error):
                self.continuation = self.continuation or error
            else:
                self._just_failed.append(future)
        return True

    def note_error(self, error: BaseException, scope: Scope) -> None:
        """Record an error that no code can retrieve, such as a callback's."""
        failed: asyncio.Future[Any] = asyncio.Future(loop=self._state.loop)
        failed.set_exception(error)
        self.note_end(failed, scope)

    def log_new(self) -> None:
        """Log the new errors that the code has not retrieved. Call this once the code is idle."""
        if self._just_failed:
            just_failed, self._just_failed = list(filter(_is_unretrieved, self._just_failed)), []
            self._failed += just_failed
            for error in _errors_of(just_failed):
                level = logging.WARNING if errors.is_step_failure(error) else logging.ERROR
                self._state.log.log(level, "no code has taken this error", exc_info=error)

    def unretrieved_errors(self) -> Iterator[BaseException]:
        while self._failed and not _is_unretrieved(self._failed[0]):
            self._failed.popleft()
        return _errors_of(filter(_is_unretrieved, self._failed))


def _errors_of(futures: Iterable["asyncio.Future[Any]"]) -> Iterator[BaseException]:
    return (each._exception for each in futures if each._exception is not None)


def _is_unretrieved(future: "asyncio.Future[Any]") -> bool:
    """Return whether no code has seen the future's error. asyncio clears `_log_traceback` when the error is read."""
    return future._log_traceback
