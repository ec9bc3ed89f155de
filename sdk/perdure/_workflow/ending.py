"""Decides when a workflow's code has ended, and with which outcome.

The outcome is decided when the main function returns or raises, or when any task continues as new. The tasks
that are still running are then cancelled, as `asyncio.run` does, except for those that await a protected
step. A step is protected if it is under `asyncio.shield`, or is clean-up, such as in an `except` or `finally`
block. The ending is complete once no protected step is open.
"""

import asyncio
import contextlib
import traceback

from perdure._shared import limits
from perdure._shared.errors import HistoryMismatch, InvalidRequest
from perdure._workflow.event_loop.futures import WorkflowTask
from perdure._workflow.event_loop.scopes import Scope
from perdure._workflow.failures import errors
from perdure._workflow.failures.compensation import CompensationTracker
from perdure._workflow.failures.unhandled import UnhandledErrors
from perdure._workflow.state import WorkflowState
from perdure._workflow.steps.open_steps import OpenSteps
from perdure._workflow.steps.unawaited import CallSite, UnawaitedSteps
from perdure._workflow.steps.unobserved_signals import UnobservedSignals

# A task may catch every cancellation and wait again, so its waits are cancelled only this often.
_MOST_WAIT_ROUNDS = 20


class Ending:
    def __init__(
        self,
        state: WorkflowState,
        open_steps: OpenSteps,
        unawaited: UnawaitedSteps,
        unobserved_signals: UnobservedSignals,
        compensation: CompensationTracker,
        unhandled_errors: UnhandledErrors,
    ) -> None:
        self._state = state
        self._open_steps = open_steps
        self._unawaited = unawaited
        self._unobserved_signals = unobserved_signals
        self._compensation = compensation
        self._unhandled_errors = unhandled_errors
        # The outcome is known, but other tasks may still be cleaning up.
        self.is_decided = False
        # Nothing is left to wait for, so the outcome can be reported.
        self.is_complete = False
        # The exception that ended the code, which may be a `ContinueAsNew`. None if the code returned.
        self.error: BaseException | None = None
        # A deadline on the loop's clock. If a task was already sleeping in clean-up code when the outcome was
        # decided, the workflow waits for that sleep only if it ends by this deadline.
        self._sleeps_until = 0.0
        self._was_decided_uncancelled = False
        self._wait_rounds = 0

    @property
    def is_by_cancellation(self) -> bool:
        return self._state.was_cancelled and isinstance(self.error, asyncio.CancelledError)

    @property
    def was_decided_before_cancel(self) -> bool:
        """Whether the cancel entry came only after the outcome was decided."""
        return self._state.was_cancelled and self._was_decided_uncancelled

    @property
    def is_failure(self) -> bool:
        return self.error is not None and not errors.continuation(self.error) and not self.is_by_cancellation

    def update(self, main: WorkflowTask) -> None:
        """Check whether the code has ended and, if so, stop its other tasks. Call this once each entry is processed."""
        state = self._state
        if state.rules == 1:
            self.is_complete = main.done()
            self.error = errors.error_of(main) if self.is_complete else None
            return

        if not self.is_decided:
            self._decide(main)
            if self.is_decided and self._stalls_at_bug():
                return
        if self.is_decided and not self._unawaited.discarded:
            self.is_complete = self._stop_tasks()
            self._unhandled_errors.log_new()
            self._unobserved_signals.return_late_cancelled()
        if self.is_complete:
            self._complete(main)
        self._refuse_unawaited()
        if self.is_complete:
            self._stalls_at_bug()

    def _stalls_at_bug(self) -> bool:
        """Under `on_error="stall"`, stall if the code has raised something other than a `Failure`, and return True.

        Code that has already compensated for the error fails as usual, since no fix could go on from there.
        """
        state, error = self._state, self.error
        if error is None or not (state.stalls_on_error and self.is_failure):
            return False
        if (bug := errors.first_bug(error)) is None or self._compensation.has_compensated(
            self._compensation.origin_of(error)
        ):
            return False
        state.stall(f"raised {_described(bug)}")
        return True

    def refuse_error_in_replay(self) -> None:
        """Raise `HistoryMismatch` if the code failed during replay. It got further before, so it must have changed."""
        state, error = self._state, self.error
        if error is None or not (self.is_complete and self.is_failure and state.is_replaying):
            return

        raise HistoryMismatch(
            f"workflow {state.handler.name!r} raised in replay, after step {state.recorded_steps}: {_described(error)}"
        ) from error

    def _decide(self, main: WorkflowTask) -> None:
        state = self._state
        self.error = errors.error_of(main) if main.done() else None
        if self.error is None:
            try:
                state.check_values()
            except InvalidRequest as error:
                self.error = error
        if self.error is None:
            self.error = self._unhandled_errors.continuation
        self.is_decided = main.done() or self.error is not None
        if self.error is not None:
            self._compensation.origin_of(self.error)
        if self.is_decided:
            self._was_decided_uncancelled = not state.was_cancelled
            self._sleeps_until = state.loop.elapsed + limits.CLEANUP_SLEEP_SECONDS
            self._warn_of_dropped_work()
            self._refuse_queued_items()

    def _warn_of_dropped_work(self) -> None:
        if self.is_failure or self.is_by_cancellation:
            return

        self._unawaited.note_return()
        if count := self._open_steps.unfinished_handlers(self._sleeps_until):
            self._state.log.warning(
                "the code ended while tasks awaited %d of its steps, which are cancelled", count
            )

    def _refuse_queued_items(self) -> None:
        """Stall if the code continues as new while an `asyncio.Queue` still has items.

        The stall loses nothing: corrected code is replayed to this point, and finds the same items.
        """
        if (
            self.error
            and errors.continuation(self.error)
            and (leftover := self._state.loop.queues.leftover())
        ):
            self._state.stall(
                f"continues as new with {leftover}, which would be lost. First empty the queue with "
                "get_nowait(), and pass its items on in the input of continue_as_new"
            )

    def _stop_tasks(self) -> bool:
        """Cancel each task once, unless it is shielded or cleaning up. Return whether no protected step is open."""
        state = self._state
        while True:
            self._open_steps.end_cancelled_awaits()
            busy = _BusyScopes(self._open_steps, self._sleeps_until)
            has_cancelled = False
            for task in list(state.loop.unstopped_tasks):
                if task in state.loop.tasks and not busy.spares(task.scope):
                    has_cancelled = True
                    state.loop.note_stopped(task)
                    self._open_steps.cancel_task(task)
            if has_cancelled and not state.loop.is_deadlocked:
                continue
            if any(self._open_steps.protected_scopes(self._sleeps_until)):
                return False
            if state.loop.is_deadlocked or not (self._cancel_waits() or self._close_generators()):
                return True

    def _cancel_waits(self) -> bool:
        """Cancel the waits that stopped tasks have begun in their clean-up, so that the rest of that clean-up runs."""
        self._wait_rounds += 1
        return self._wait_rounds <= _MOST_WAIT_ROUNDS and self._open_steps.cancel_external_waits()

    def _close_generators(self) -> bool:
        """Close unfinished async generators, whose `finally` blocks may still have to release something with a step.

        Return whether any existed.
        """
        loop = self._state.loop
        closing = loop.close_generators() if self._open_steps.count else []
        for task in closing:
            loop.note_stopped(task)
        loop.run_until_idle()
        return bool(closing)

    def _complete(self, main: WorkflowTask) -> None:
        """Settle the outcome, now that every task has stopped. A background task's bug can still fail the workflow."""
        if count := len(self._state.loop.tasks):
            self._state.log.warning(
                "%d of the code's tasks went on waiting after they were cancelled, so the workflow ends without "
                "the rest of their clean-up",
                count,
            )
        unretrieved = [
            each for each in self._unhandled_errors.unretrieved_errors() if not errors.is_step_failure(each)
        ]
        if main.scope.was_stopped and main._exception is not None:
            unretrieved.insert(0, main._exception)

        # A background task's error replaces a result or a continue-as-new, but not an earlier failure or a
        # cancellation.
        if not self.is_failure and not self.is_by_cancellation:
            failures = (each for each in unretrieved if not errors.continuation(each))
            if (failure := next(failures, None)) is not None:
                self.error = failure
                self._compensation.note_retrieved(failure)
        # A task may have put more items in a queue while it cleaned up.
        self._refuse_queued_items()
        self._unobserved_signals.return_all()

    def _refuse_unawaited(self) -> None:
        """Fail the workflow if the code forgot to await a step.

        The workflow fails at once, so that no later step starts and a rerun can go on from that very line. If
        a failed step or a cancel may have kept the code from reaching the `await`, only a warning is logged.
        """
        state, unawaited = self._state, self._unawaited
        call: CallSite | None = unawaited.discarded
        if call is None and (self.is_complete or unawaited.has_dropped):
            forgotten, unreached = unawaited.take_dropped(code_has_ended=self.is_complete)
            if self.is_failure or self.is_by_cancellation:
                return
            call = next(iter(forgotten), None)
            for each in unreached:
                state.log.warning("%s, so it did not run", each)

        if call is not None:
            self.is_decided = self.is_complete = True
            self.error = call.failure()
            self._compensation.origin_of(self.error).entry = call.entry


def _described(error: BaseException) -> str:
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if "/perdure/_" not in frame.filename and frame.filename != contextlib.__file__
    ]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


class _BusyScopes:
    """The scopes of the tasks that await a shielded or clean-up step, and of the tasks that started those tasks."""

    def __init__(self, steps: OpenSteps, sleeps_until: float) -> None:
        self._steps, self._sleeps_until = steps, sleeps_until
        self._scopes: set[Scope] = set()
        self._steps_seen = 0

    def spares(self, scope: Scope) -> bool:
        """Return whether the ending must leave this scope's task running for now."""
        for owner in self._steps.protected_scopes(self._sleeps_until, after=self._steps_seen):
            self._scopes.update(owner.lineage())
        self._steps_seen = self._steps.count
        return bool(self._scopes) and (scope in self._scopes or scope.is_cleaning_up or scope.is_under_shield)
