"""A workflow instance: one workflow's code, alive in a worker's memory.

The server stores only a workflow's history. An instance rebuilds the code's state by reading that history one
record at a time. An entry (the start, the end of a step, or a cancellation) is given to the code, which then runs
until every task is waiting. A recorded step is compared with the next step that the code has started. A first run
and a replay go through exactly the same calls, so they reach the same state.

If the code does not fit the history, or the history contains something that this release does not know,
`read` raises `HistoryMismatch`. The workflow then stalls: the turn records no steps, and a worker with
corrected or newer code can continue the workflow later.
"""

import asyncio
import contextvars
import time
from collections.abc import Coroutine
from datetime import datetime
from logging import Logger
from types import FrameType
from typing import Any, cast

from perdure._definitions.handler import Handler
from perdure._payloads.codec import Packed
from perdure._shared import step_identity
from perdure._shared.errors import HistoryMismatch
from perdure._util import running_workflow
from perdure._workflow.determinism import Guard
from perdure._workflow.ending import Ending
from perdure._workflow.event_loop.futures import Timer, WorkflowTask
from perdure._workflow.event_loop.loop import WorkflowLoop
from perdure._workflow.event_loop.scopes import Scope
from perdure._workflow.failures.compensation import CompensationTracker
from perdure._workflow.failures.unhandled import UnhandledErrors
from perdure._workflow.history.pending_steps import describe
from perdure._workflow.history.unknown_records import unknown_part
from perdure._workflow.main import main
from perdure._workflow.state import WorkflowState
from perdure._workflow.steps.calls import StepFactory
from perdure._workflow.steps.open_steps import OpenSteps
from perdure._workflow.steps.unawaited import UnawaitedSteps
from perdure._workflow.steps.unobserved_signals import UnobservedSignals
from perdure._workflow.values import WorkflowValues
from perdure.v1 import workflow_pb2 as wire

_DRAIN_ROUNDS = 100

# Instances whose code does not end when it is cancelled. They are kept for ever, because the garbage collector
# would otherwise run their `finally` blocks in the middle of other code.
_unstoppable: list["WorkflowInstance"] = []


def current(what: str, hint: str = "") -> "WorkflowInstance":
    """Return the instance whose code is running. If there is none, raise an error which says that `what` needs one."""
    return cast("WorkflowInstance", running_workflow.require(what, hint))


class WorkflowInstance:
    """Feeds a history to a workflow's code, and connects the code's event loop to the parts that track it."""

    def __init__(self, handler: Handler[Any, Any], run_id: str, scheduled_for: datetime | None) -> None:
        self.loop = WorkflowLoop(self)
        self.state = state = WorkflowState(handler, run_id, scheduled_for, self.loop)
        self.compensation = CompensationTracker(state)
        self.unhandled_errors = UnhandledErrors(state, self.compensation)
        self.unawaited = UnawaitedSteps(state)
        self.open_steps = OpenSteps(state, self.compensation, self.unhandled_errors)
        self._unobserved_signals = UnobservedSignals(self.open_steps)
        self.steps = StepFactory(state, self.open_steps, self.unawaited, self.compensation)
        self.ending = Ending(
            state,
            self.open_steps,
            self.unawaited,
            self._unobserved_signals,
            self.compensation,
            self.unhandled_errors,
        )
        self._guard = Guard(handler)
        # When the code began to run, on the monotonic clock. None while it is idle. Another thread reads this.
        self.busy_since: float | None = None

    @property
    def has_ended(self) -> bool:
        return self.ending.is_complete

    def read(self, record: wire.HistoryRecord) -> None:
        """Apply the history's next record. Raise `HistoryMismatch` if the code does not fit the record."""
        if (unknown := unknown_part(record)) is not None:
            raise HistoryMismatch(
                f"the history of workflow {self.state.handler.name!r} has {unknown} that this release of Perdure "
                "does not know; upgrade the worker"
            )

        if record.HasField("step"):
            self._match(record.step)
        elif not self.has_ended:
            self.busy_since = time.monotonic()
            try:
                with self._guard:
                    self._feed(record.entry)
            finally:
                self.busy_since = None
                self._guard.raise_violation()

    def close(self) -> None:
        """Discard the instance by cancelling its tasks. Nothing that they do meanwhile is recorded."""
        self.state.is_evicted, self.loop.is_deadlocked, self.loop.is_halted = True, False, False
        with self._guard:
            self._drain()

    def _drain(self) -> None:
        for _ in range(_DRAIN_ROUNDS):
            if not self.loop.tasks:
                self.loop.close_generators()
                self.loop.run_until_idle()
            if not self.loop.tasks:
                return
            for task in list(self.loop.tasks):
                task.cancel()
            self.open_steps.end_all_awaits()
            self.loop.run_until_idle()
        _unstoppable.append(self)

    def _match(self, recorded: wire.RecordedStep) -> None:
        """Check that the oldest of the code's pending steps is the one that the history recorded."""
        state = self.state
        if state.pending_steps:
            pending = state.pending_steps.popleft()
            difference = pending.difference(recorded)
            state.has_moved_steps |= recorded.place != step_identity.stored_place(pending.new.place)
        else:
            difference = "the code now ends before it" if self.has_ended else "the code no longer asks for it"

        if difference is not None:
            raise HistoryMismatch(
                f"workflow {state.handler.name!r} does not fit its history at step {recorded.number}, "
                f"{recorded.stage!r} ({describe(recorded.kind, recorded.target)}): {difference}"
            )
        state.recorded_steps += 1

    def _feed(self, entry: wire.HistoryEntry) -> None:
        """Give one entry to the code, and run the code until every task is waiting."""
        state, event = self.state, entry.WhichOneof("event")
        if event == "started":
            self._start(entry)
        state.advance_to(entry)
        assert state.main is not None

        if event == "step_ended":
            self.open_steps.end(entry.step_ended)
        elif event == "cancelled":
            state.was_cancelled = True
            self.unawaited.note_interruption()
            self.open_steps.cancel_code(state.main, set(entry.cancelled.spared))
        self.loop.run_until_idle()

        if state.stall_reason is None:
            self.unhandled_errors.log_new()
            self._unobserved_signals.return_late_cancelled()
            self.ending.update(state.main)
        if state.stall_reason is not None:
            raise HistoryMismatch(state.stall_reason)
        if state.entries == state.replay_until:
            self._finish_replay()

    def _finish_replay(self) -> None:
        """At the end of a replay, check that the code gave the same `patched` calls and context values as before."""
        state = self.state
        state.loop.was_clock_read = False
        # Earlier turns have already sent what the code wrote to the context up to here.
        if state.values_in_use is not None:
            state.values_in_use.rebase()
        # Skip these checks if the code failed during the replay, since its own error is the more useful message.
        if state.rules > 1 and not self.ending.is_failure:
            state.patches.check_replay(state.handler.name, state.handler._retired_patches)
            if state.published and isinstance(state.values, WorkflowValues):
                state.values.check_replay(state.handler.name, state.published)

    def _start(self, entry: wire.HistoryEntry) -> None:
        """Create the main task, which reads the input and calls the workflow's function."""
        state = self.state
        state.start(entry.started, entry.time)
        self._guard.is_on = state.rules > 1

        input, call = Packed(entry.started.input_json, entry.started.input_hints), entry.started.entity
        state.main = self.loop.create_task(main(state, input, call), context=contextvars.Context())

    # The `RunningWorkflow` protocol, through which handlers and the transport reach this instance.

    @property
    def rules(self) -> int:
        return self.state.rules

    @property
    def log(self) -> Logger:
        return self.state.log

    def call_handler(self, handler: Handler[Any, Any], input: Any) -> Coroutine[Any, Any, Any]:
        return self.steps.call_handler(handler, input)

    # The `LoopListener` protocol, through which the event loop reports what the code does.

    def on_timer(self, timer: Timer, delay: float, *, is_sleep: bool) -> None:
        self.open_steps.start_timer(timer, delay, is_sleep=is_sleep)

    def on_shield(self, scope: Scope) -> None:
        self.open_steps.shield(scope)

    def on_new_task(self, *, is_sleep: bool) -> None:
        self.compensation.note_action(has_effect=not is_sleep)

    def on_gather(self, gather: "asyncio.Future[Any]", caller: FrameType) -> None:
        self.unawaited.note_gather(gather, caller)

    def on_future_done(self, future: "asyncio.Future[Any]", scope: Scope) -> None:
        has_failed = self.unhandled_errors.note_end(future, scope)
        if not has_failed and isinstance(future, WorkflowTask):
            self._unobserved_signals.note_end(future)

    def on_callback_error(self, error: BaseException, scope: Scope) -> None:
        self.unhandled_errors.note_error(error, scope)

    def on_task_cancel(self, *, is_late: bool) -> None:
        self.unawaited.note_interruption()
        if is_late:
            self._unobserved_signals.note_late_cancel()

    def on_error_retrieved(self, future: "asyncio.Future[Any]") -> None:
        if future._exception is not None:
            self.compensation.note_retrieved(future._exception)
