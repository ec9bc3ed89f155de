"""The steps that workflow code is awaiting: how each is asked for, given up, shielded and ended."""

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
    # Of the task that awaits it.
    scope: Scope
    is_cleanup: bool
    # A timeout's timer has no work to finish, so no shield protects it.
    may_be_shielded: bool = True
    is_shielded: bool = False

    @property
    def is_cancel_requested(self) -> bool:
        return isinstance(self.awaited, StepFuture) and self.awaited.is_cancel_requested


class OpenSteps:
    def __init__(
        self, state: WorkflowState, compensation: CompensationTracker, unhandled_errors: UnhandledErrors
    ) -> None:
        self._state = state
        self._compensation = compensation
        self._unhandled_errors = unhandled_errors
        self._loop = state.loop
        # How many steps the code has asked for, which is also the number of the last.
        self.count = 0
        self._open: dict[int, _OpenStep] = {}
        # Those of them that the code has given up, and whose attempts have yet to stop.
        self._stopping: dict[int, None] = {}
        self._has_shields = False

    # What the code calls, through the loop and its steps.

    def prepare(self, new: wire.NewStep, kind: int, target: str) -> None:
        """The code has made a step. Another task may await it, so what depends on this task is noted now."""
        self._note_cleanup(new, kind)
        new.place = self._loop.scope.next_step_place(target)

    def start(self, kind: int, target: str, new: wire.NewStep, input_codec: Codec) -> StepFuture:
        """The future's result is the history's `StepEnded`."""
        # The step may have been made before the error that is being handled now.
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
        if delay <= 0:
            self._loop.fire(timer)
        elif delay <= limits.LONGEST_SECONDS:
            scope, stage = self._loop.scope, pipeline_pb2.Stage(name="sleep", sleep_seconds=delay)
            is_cleanup = is_sleep and self._compensation.note_action(has_effect=False)
            new = wire.NewStep(stage=stage, cleanup=is_cleanup, place=scope.next_step_place(""))
            self._add(_OpenStep(timer, wire.STEP_KIND_SLEEP, scope, is_cleanup, is_sleep), "", new, PLAIN)
            timer.on_cancel = partial(self.request_cancel, self.count, forget=True)

    def request_cancel(self, number: int, *, forget: bool = False) -> None:
        self._state.output.cancels.append(wire.CancelStep(step=number, entry=self._state.entries))
        if forget:
            self._open.pop(number, None)
        elif number in self._open:
            self._stopping[number] = None

    def shield(self, scope: Scope) -> None:
        """The steps of this task, and of those that it starts, go on through a cancel."""
        if self._state.rules > 1 and not scope.is_shielded:
            scope.is_shielded = self._has_shields = True
            for number, step in self._open.items() if scope.has_steps else ():
                self._shield_step(number, step)

    def _note_cleanup(self, new: wire.NewStep, kind: int) -> None:
        is_wait = kind in EXTERNAL_WAITS
        new.may_compensate = self._compensation.note_action(has_effect=not (is_wait or new.undoes_nothing))
        # A wait for someone outside has no work to finish, and could hold up a cancel for ever.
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

    # What the history does to them.

    def end(self, ended: wire.HistoryEntry.StepEnded) -> None:
        state = self._state
        step = self._open.pop(ended.step, None)
        self._stopping.pop(ended.step, None)
        # A child workflow that the code has cancelled can still fail, as when its compensation does.
        if ended.HasField("error") and (step is None or step.is_cancel_requested):
            failure = errors.step_failure(ended.error, self._compensation.here(), state.rules)
            self._unhandled_errors.note_error(failure, self._loop.scope)

        if step is None:
            return
        if isinstance(step.awaited, Timer):
            self._compensation.last_timer_entry = state.entries
            self._loop.fire(step.awaited)
        elif step.is_cancel_requested or not ended.HasField("outcome"):
            step.awaited.end_cancelled()
        else:
            step.awaited.set_result(ended)

    def cancel_code(self, main: WorkflowTask, spared: Collection[int]) -> None:
        """The cancellation goes down through the tasks first, so that none of them gets it twice."""
        stopped = [number for number in self._open if number not in spared]
        if not main.scope.was_stopped:
            self._loop.call_soon(main.cancel)
        self._loop.run_until_idle()

        while reached := [n for n in stopped if n in self._open and self._open[n].is_cancel_requested]:
            self._end_awaits(reached)
            self._loop.run_until_idle()
        self._end_awaits(stopped)

    # What the end of the code does to them.

    def protected_scopes(self, sleeps_until: float, after: int = 0) -> Iterator[Scope]:
        """The scopes of the steps, with numbers above `after`, that are to finish before the workflow ends."""
        numbers = range(after + 1, self.count + 1) if after else self._open
        for step in map(self._open.get, numbers):
            if step is not None and not step.is_cancel_requested and self._is_protected(step, sleeps_until):
                yield step.scope

    def unfinished_handlers(self, sleeps_until: float) -> int:
        """How many steps of handlers the end of the code is about to cancel."""
        return sum(
            step.kind == wire.STEP_KIND_HANDLER
            and not step.is_cancel_requested
            and not self._is_protected(step, sleeps_until)
            for step in self._open.values()
        )

    def cancel_task(self, task: WorkflowTask) -> None:
        """The server holds compensation back until cancelled steps have stopped, so no await needs to."""
        self._loop.call_soon(task.cancel)
        self._loop.run_until_idle()
        self.end_cancelled_awaits()

    def end_cancelled_awaits(self) -> None:
        while self._stopping:
            cancelled, self._stopping = list(self._stopping), {}
            self._end_awaits(cancelled)
            self._loop.run_until_idle()

    def end_all_awaits(self) -> None:
        self._end_awaits(list(self._open))

    def _is_protected(self, step: _OpenStep, sleeps_until: float) -> bool:
        # Code that ends by itself does not wait for a signal or an approval that a shielded task awaits.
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
