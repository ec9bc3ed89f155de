"""Tracks where workflow code met each error, and whether the code then compensated, which may have undone its work.

The retry of a failed workflow goes on from the entry at which the code met the error, but starts afresh if the code
compensated. So the steps that were a reaction to the error must be told from unrelated work in other tasks.

An action is making a step that has an effect, or starting a task. Actions are numbered across the workflow. The
code has compensated if it took an action while it handled the error, or if a task that the error passed through
took an action after the error.
"""

import asyncio
import dis
import sys
from dataclasses import dataclass

from perdure._shared.errors import Failure
from perdure._workflow import finally_blocks
from perdure._workflow.event_loop.scopes import Scope
from perdure._workflow.state import WorkflowState

_ORIGIN = "_perdure_origin"


@dataclass(slots=True)
class ErrorOrigin:
    """Where the code first met an error."""

    entry: int
    scope: Scope
    # How many actions (steps with an effect, and new tasks) the workflow had taken when its code could first
    # react to the error.
    actions_before: int
    # The code made a step with an effect while it handled the error.
    was_compensated: bool = False

    def attach(self, error: BaseException) -> None:
        vars(error).setdefault(_ORIGIN, self)

    def note_end_of(self, ended: Scope) -> None:
        """Record that the error has propagated as far as the task `ended`, and has ended that task.

        If a task that the error passed through took an action after the error, that counts as compensation.
        """
        for scope in self.scope.lineage():
            self.was_compensated |= scope.last_action > self.actions_before
            if scope is ended:
                return


class CompensationTracker:
    def __init__(self, state: WorkflowState) -> None:
        self._state = state
        # How many actions the code has taken.
        self._action_count = 0
        # The number of the history entry at which a timer last fired. A `TimeoutError` is assumed to come from there.
        self.last_timer_entry = 0
        # The number of the last history entry at which a task took an action while it handled a `CancelledError`.
        self._last_cancelled_task_entry = 0

    def note_action(self, *, has_effect: bool) -> bool:
        """Record that the running task is making a step, a sleep or a task. Return whether the task is cleaning up."""
        loop, handling = self._state.loop, sys.exception()
        scope = loop.scope
        # Until the main task exists, the frames are the worker's own.
        frame = None if self._state.main is None else sys._getframe(2)
        is_cleaning_up = handling is not None or finally_blocks.is_in_finally(frame)
        scope.note_cleanup(is_cleaning_up, handles_error=handling is not None)
        loop.note_effect()

        if has_effect:
            scope.last_action = self._action_count = self._action_count + 1
        if isinstance(handling, asyncio.CancelledError):
            if has_effect:
                self._last_cancelled_task_entry = self._state.entries
        elif handling is not None:
            self.origin_of(handling).was_compensated |= has_effect
        return scope.is_cleaning_up

    def note_retrieved(self, error: BaseException) -> None:
        """Record that the code has retrieved an ended task's error. Earlier actions were no reaction to that error."""
        self.origin_of(error).actions_before = self._action_count

    def here(self, scope: Scope | None = None) -> ErrorOrigin:
        """Return the origin of an error that the code meets now."""
        return ErrorOrigin(self._state.entries, scope or self._state.loop.scope, self._action_count)

    def origin_of(self, error: BaseException, scope: Scope | None = None) -> ErrorOrigin:
        """Return the origin of this error or of its cause. If neither has one, the code is meeting the error now."""
        origin = self._inherited(error, self.here(scope), set())
        origin.attach(error)
        return origin

    def has_compensated(self, origin: ErrorOrigin) -> bool:
        return (
            origin.was_compensated
            or self._last_cancelled_task_entry >= origin.entry
            or any(scope.last_action > origin.actions_before for scope in origin.scope.lineage())
        )

    def _inherited(self, error: BaseException | None, default: ErrorOrigin, seen: set[int]) -> ErrorOrigin:
        while error is not None and id(error) not in seen:
            seen.add(id(error))
            if isinstance(origin := getattr(error, _ORIGIN, None), ErrorOrigin):
                return origin
            if isinstance(error, BaseExceptionGroup):
                members = (self._inherited(each, default, seen) for each in error.exceptions)
                return min(members, key=lambda each: each.entry)
            if isinstance(error, TimeoutError) and self.last_timer_entry:
                return ErrorOrigin(self.last_timer_entry, default.scope, default.actions_before)
            error = error.__cause__ or _replaced_by(error)
        return default


def _replaced_by(error: BaseException) -> BaseException | None:
    """Return the error that an `except` block was handling when it deliberately raised this one.

    Return None if the error came from a bug in the block, and not from a `raise` statement there.
    """
    handled, innermost = error.__context__, error.__traceback__
    while innermost is not None and innermost.tb_next is not None:
        innermost = innermost.tb_next
    if isinstance(error, Failure) or innermost is None or handled is None or handled.__traceback__ is None:
        return handled

    frame = innermost.tb_frame
    is_raise = frame.f_code.co_code[innermost.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return handled if is_raise and handled.__traceback__.tb_frame is frame else None
