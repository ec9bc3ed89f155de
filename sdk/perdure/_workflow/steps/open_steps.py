"""The steps that workflow code is awaiting: how each is started, cancelled, shielded and ended."""

import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial

from perdure._payloads.codec import PLAIN, Codec
from perdure._shared import limits
from perdure._workflow.event_loop.futures import StepFuture, Timer, WorkflowTask
from perdure._workflow.event_loop.scopes import Scope
from perdure._workflow.failures import errors
from perdure._workflow.failures.compensation import CompensationTracker
from perdure._workflow.failures.unhandled import UnhandledErrors
from perdure._workflow.history.pending_steps import EXTERNAL_WAITS, PendingStep
from perdure._workflow.state import WorkflowState
from perdure.v1 import pipeline_pb2
from perdure.v1 import workflow_pb2 as wire


@dataclass(slots=True)
class _OpenStep:
    awaited: StepFuture | Timer
    kind: int
    # The scope of the task that awaits the step.
    scope: Scope
    is_cleanup: bool
    # False for the timer of a timeout, which has no work to finish, so that no shield protects it.
    may_be_shielded: bool = True
    is_shielded: bool = False

    @property
    def is_cancel_requested(self) -> bool:
        return isinstance(self.awaited, StepFuture) and self.awaited.is_cancel_requested


class OpenSteps:
    """Numbers each step as it starts, and keeps it until the history ends it or the code stops waiting."""

    def __init__(
        self, state: WorkflowState, compensation: CompensationTracker, unhandled_errors: UnhandledErrors
    ) -> None:
        self._state = state
        self._compensation = compensation
        self._unhandled_errors = unhandled_errors
        self._loop = state.loop
        # How many steps the code has started, which is also the number of the last step.
        self.count = 0
        self._open: dict[int, _OpenStep] = {}
        # The numbers of the open steps that the code has cancelled, and whose attempts have yet to stop.
        self._stopping: dict[int, None] = {}
        self._has_shields = False
        # The number of the last entry that ended a sleep, or a wait for a signal or an approval.
        self.last_wait_entry = 0

    def kinds(self) -> Iterator[int]:
        """Yield the kind of each open step."""
        return (step.kind for step in self._open.values())

    def __len__(self) -> int:
        return len(self._open)

    # Called by the workflow's code, through the loop and through `Step`.

    def prepare(self, new: wire.NewStep, kind: int, target: str) -> None:
        """Give a new step its place (its id across reruns), and mark whether it is clean-up or may be compensation.

        Both depend on the task that makes the step, not on the task that awaits it.
        """
        self._note_cleanup(new, kind)
        new.place = self._loop.scope.next_step_place(target)

    def start(self, kind: int, target: str, new: wire.NewStep, input_codec: Codec) -> StepFuture:
        """Start a step, and return a future whose result will be the history's `StepEnded`."""
        # A step that was made before an error, but is awaited while the code handles that error, may be
        # compensation. So work out its clean-up flags again.
        if sys.exception() is not None and not new.may_compensate:
            self._note_cleanup(new, kind)

        waits_for_stop = kind == wire.STEP_KIND_HANDLER
        request_cancel = partial(self.request_cancel, self.count + 1, forget=not waits_for_stop)
        future = StepFuture(
            self._loop, request_cancel, waits_for_stop=waits_for_stop, rules=self._state.rules
        )
        self._add(_OpenStep(future, kind, self._loop.scope, new.cleanup), target, new, input_codec)
        return future

    def start_timer(self, timer: Timer, delay: float, *, is_sleep: bool) -> None:
        """Start a sleep step for the timer.

        A timer that is already due needs no step, and one over 100 years never fires.
        """
        if delay <= 0:
            self._loop.fire(timer)
        elif delay <= limits.LONGEST_SECONDS:
            scope, stage = self._loop.scope, pipeline_pb2.Stage(name="sleep", sleep_seconds=delay)
            is_cleanup = is_sleep and self._compensation.note_action(has_effect=False)
            new = wire.NewStep(stage=stage, cleanup=is_cleanup, place=scope.next_step_place(""))
            self._add(_OpenStep(timer, wire.STEP_KIND_SLEEP, scope, is_cleanup, is_sleep), "", new, PLAIN)
            timer.on_cancel = partial(self.request_cancel, self.count, forget=True)

    def request_cancel(self, number: int, *, forget: bool = False) -> None:
        """Ask the server to cancel a step. With `forget`, do not wait for the history to say that it has stopped."""
        self._state.output.cancels.append(wire.CancelStep(step=number, entry=self._state.entries))
        if forget:
            self._open.pop(number, None)
        elif number in self._open:
            self._stopping[number] = None

    def shield(self, scope: Scope) -> None:
        """Protect the steps of this scope's task, and of the tasks that it starts, from a cancel of the workflow."""
        if self._state.rules > 1 and not scope.is_shielded:
            scope.is_shielded = self._has_shields = True
            for number, step in self._open.items() if scope.has_steps else ():
                self._shield_step(number, step)

    def _note_cleanup(self, new: wire.NewStep, kind: int) -> None:
        is_wait = kind in EXTERNAL_WAITS
        new.may_compensate = self._compensation.note_action(has_effect=not (is_wait or new.undoes_nothing))
        # A wait for a signal or an approval never counts as clean-up, which a cancel would let finish. The
        # wait has no work to finish, and could delay the cancel for ever.
        new.cleanup = self._loop.scope.may_be_reacting and not is_wait

    def _add(self, step: _OpenStep, target: str, new: wire.NewStep, input_codec: Codec) -> None:
        self.count += 1
        self._open[self.count] = step
        step.scope.note_step()
        if self._has_shields:
            self._shield_step(self.count, step)

        new.entry = self._state.entries
        if not self._state.is_evicted:
            self._state.pending_steps.append(PendingStep(self.count, step.kind, target, new, input_codec))

    def _shield_step(self, number: int, step: _OpenStep) -> None:
        if step.may_be_shielded and not step.is_shielded and step.scope.is_under_shield:
            step.is_shielded = True
            self._state.output.shielded.append(number)

    # Called for the history's entries.

    def end(self, ended: wire.HistoryEntry.StepEnded) -> None:
        """Wake the code that awaits the step which has ended."""
        state = self._state
        step = self._open.pop(ended.step, None)
        self._stopping.pop(ended.step, None)
        # A child workflow that the code has cancelled can still fail, as when its compensation does. No code will see
        # that error, so it is recorded as unhandled.
        if ended.HasField("error") and (step is None or step.is_cancel_requested):
            failure = errors.step_failure(ended.error, self._compensation.here(), state.rules)
            self._unhandled_errors.note_error(failure, self._loop.scope)

        if step is None:
            return
        if step.kind != wire.STEP_KIND_HANDLER:
            self.last_wait_entry = state.entries
        if isinstance(step.awaited, Timer):
            self._compensation.last_timer_entry = state.entries
            self._loop.fire(step.awaited)
        elif step.is_cancel_requested or not ended.HasField("outcome"):
            step.awaited.end_cancelled()
        else:
            step.awaited.set_result(ended)

    def cancel_code(self, main: WorkflowTask, spared: Collection[int]) -> None:
        """Cancel the workflow's code. The server has already stopped every open step but the `spared` ones.

        The cancellation first travels down from the main task, and only then are the remaining awaits ended
        directly. That way no task is cancelled twice.
        """
        stopped = [number for number in self._open if number not in spared]
        if not main.scope.was_stopped:
            self._loop.call_soon(main.cancel)
        self._loop.run_until_idle()

        while reached := [n for n in stopped if n in self._open and self._open[n].is_cancel_requested]:
            self._end_awaits(reached)
            self._loop.run_until_idle()
        self._end_awaits(stopped)

    # Called by `Ending`.

    def protected_scopes(self, sleeps_until: float, after: int = 0) -> Iterator[Scope]:
        """Yield the scope of each shielded or clean-up step that must finish before the workflow ends.

        Only steps with numbers above `after` are considered. See `Ending` for `sleeps_until`.
        """
        numbers = range(after + 1, self.count + 1) if after else self._open
        for step in map(self._open.get, numbers):
            if step is not None and not step.is_cancel_requested and self._is_protected(step, sleeps_until):
                yield step.scope

    def unfinished_handlers(self, sleeps_until: float) -> int:
        """Return how many open handler steps will be cancelled because the workflow's code has ended."""
        return sum(
            step.kind == wire.STEP_KIND_HANDLER
            and not step.is_cancel_requested
            and not self._is_protected(step, sleeps_until)
            for step in self._open.values()
        )

    def cancel_task(self, task: WorkflowTask) -> None:
        """Cancel a task, and end its awaits at once.

        The task need not wait for its steps' attempts to stop, because the server delays any compensating
        step until they have stopped.
        """
        self._loop.call_soon(task.cancel)
        self._loop.run_until_idle()
        self.end_cancelled_awaits()

    def cancel_external_waits(self) -> bool:
        """Cancel the open waits for signals and approvals, and return whether there were any."""
        waits = [step.awaited for step in self._open.values() if step.kind in EXTERNAL_WAITS]
        for each in waits:
            each.cancel()
        self._loop.run_until_idle()
        return bool(waits)

    def end_cancelled_awaits(self) -> None:
        while self._stopping:
            cancelled, self._stopping = list(self._stopping), {}
            self._end_awaits(cancelled)
            self._loop.run_until_idle()

    def end_all_awaits(self) -> None:
        self._end_awaits(list(self._open))

    def _is_protected(self, step: _OpenStep, sleeps_until: float) -> bool:
        # A shielded step is waited for. The exception is a wait for a signal or an approval, which is waited
        # for only if the workflow was cancelled, and not if its code ended by itself.
        if step.is_shielded:
            return self._state.was_cancelled or step.kind not in EXTERNAL_WAITS
        if step.is_cleanup and isinstance(step.awaited, Timer) and step.awaited.when() > sleeps_until:
            return any(scope.was_stopped for scope in step.scope.lineage())
        return step.is_cleanup

    def _end_awaits(self, numbers: list[int]) -> None:
        for number in numbers:
            step = self._open.get(number)
            if step is not None and isinstance(step.awaited, StepFuture):
                del self._open[number]
                step.awaited.end_cancelled()
