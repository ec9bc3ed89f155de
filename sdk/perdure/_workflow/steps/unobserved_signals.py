"""Returns a signal to the server if the task that received it ended and no code read the task's result.

For example, the code waits for two signals with `asyncio.wait`, both arrive, and the code reads one result and
cancels the other task. Cancelling that task's step makes the server offer its signal to the next wait, so no signal
is lost.
"""

import asyncio

from perdure._workflow.event_loop.futures import WorkflowTask
from perdure._workflow.steps.open_steps import OpenSteps


class UnobservedSignals:
    def __init__(self, open_steps: OpenSteps) -> None:
        self._open_steps = open_steps
        # The ended tasks whose result may contain a signal. The code may have read some of those results since.
        self._tasks: list[WorkflowTask] = []
        self._was_any_cancelled_late = False

    def note_end(self, task: WorkflowTask) -> None:
        """Remember a task that has ended without an error, if its result may contain a signal that no code has seen."""
        if task.forwarded_step is not None and not task.is_observed:
            is_step = hasattr(task.get_coro(), "call_number")
            if not task.cancelled() and (is_step or asyncio.Future.result(task) is not None):
                self._tasks.append(task)

    def note_late_cancel(self) -> None:
        self._was_any_cancelled_late = True

    def return_late_cancelled(self) -> None:
        """Return the signals of the tasks that the code cancelled after they had ended."""
        if self._was_any_cancelled_late:
            self._return(only_cancelled=True)

    def return_all(self) -> None:
        """Return every unobserved signal, because the workflow's code has ended."""
        self._return(only_cancelled=False)

    def _return(self, *, only_cancelled: bool) -> None:
        self._was_any_cancelled_late = False
        unobserved, self._tasks = [task for task in self._tasks if not task.is_observed], []
        for task in unobserved:
            if only_cancelled and not task.was_cancelled_late:
                self._tasks.append(task)
            elif task.forwarded_step is not None:
                task.has_lost_result = True
                self._open_steps.request_cancel(task.forwarded_step)
