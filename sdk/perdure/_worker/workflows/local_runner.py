"""Runs the local steps of a worker's turns, and reports each one in time. See `local_turn.py`.

A local step passes through three threads. Its handler runs as any handler does. A turn's thread then feeds the output
to the workflow's code, and queues the report. The thread that receives the answer begins the next step.

A step that takes long, or has a secret, progress or stages to send, is *promoted*: it is reported while it is still
running, and becomes an ordinary attempt with a lease of its own. The server can then show it and stop it.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from perdure._util import tracing
from perdure._worker.attempt import Attempt
from perdure._worker.leases.renewer import reason_for
from perdure._worker.served_app import ServedHandler
from perdure._worker.slots import Slots
from perdure._worker.workflows.local_turn import LocalHandler, LocalTurn
from perdure._worker.workflows.turns import Turns
from perdure.v1 import worker_service_pb2 as wire

# A running step is promoted after this long. A finished step waits this long for the workflow's code, and is then
# reported alone.
_REPORT_SECONDS = 0.05
# A step begins only this soon after the server allowed it, since the run may have been paused or cancelled meanwhile.
_TERMS_SECONDS = 0.1
# A turn begins no step after this long, so that other workers get a share of its steps. On a worker with no free slot
# the time is shorter, since a stage with a higher priority may be waiting for the turn's slot.
_TURN_SECONDS, _FULL_TURN_SECONDS = 0.5, 0.1
# A finished step that is reported alone while the code runs costs a replay. So if a workflow's code was the cause, it
# is not waited for again for this long.
_SLOW_CODE_SECONDS = 60


@dataclass(slots=True)
class _Unreported:
    """A local step that has begun."""

    turn: LocalTurn
    # When the step must be reported, on the monotonic clock.
    due_at: float
    ended_at: float | None = None
    # The step's result, once it has been taken from the outbox.
    result: wire.Result | None = None
    # Whether the workflow's code is being fed the step's output.
    is_fed: bool = False


class LocalRunner:
    def __init__(
        self,
        served: Mapping[str, ServedHandler],
        turns: Turns,
        slots: Slots,
        start_handlers: Callable[[Sequence[Attempt]], object],
        on_turn_thread: Callable[[Callable[[], None]], None],
        on_outbox_change: Callable[[Attempt], None],
        *,
        is_clock_stopped: bool,
    ) -> None:
        self._turns = turns
        self._slots = slots
        self._start_handlers = start_handlers
        self._on_turn_thread = on_turn_thread
        self._on_outbox_change = on_outbox_change
        # How fast the server's clock runs during an attempt.
        self._clock_rate = 0 if is_clock_stopped else 1
        self._possible = {
            name: LocalHandler(each.offer)
            for name, each in served.items()
            if each.handler.slots is None and LocalHandler.may_be_local(each.offer)
        }
        # The handlers that were promoted for being slow, and have not been quick since. Their steps are dispatched,
        # which spreads them over the workers.
        self._slow: set[str] = set()
        # By workflow: the time until which its steps are reported without waiting for its code.
        self._slow_code: dict[str, float] = {}

        # Whichever thread takes a step out of `_unreported`, under this lock, reports it.
        self._lock = threading.Lock()
        self._unreported: dict[Attempt, _Unreported] = {}
        # When `report_overdue` must next look at those steps, and whether it has asked to be called again.
        self._check_at, self._is_watched = 0.0, False
        # By the turn's attempt: the turn that asked to keep its lease, or the step that is being promoted.
        self._unanswered: dict[Attempt, LocalTurn | Attempt] = {}

    def take_over(self, attempt: Attempt, result: wire.Result) -> bool:
        """Begin the step that a turn's result asks for, if it can be local. If so, the caller must not send that."""
        turn = LocalTurn.of(attempt, result, self._turns, self._possible)
        if turn is None or not self._may_begin(turn, attempt.received_at):
            return False

        attempt.runs_local_steps = True
        if (message := turn.preliminary_report()) is not None:
            self._unanswered[attempt] = turn
            attempt.outbox.close(message)
        elif step := self._begin(turn, attempt.received_at):
            self._start_handlers([step])
            # Wake the reporter, whose thread checks for overdue steps for as long as any turn has local steps.
            if not self._is_watched:
                self._on_outbox_change(attempt)
        else:
            attempt.runs_local_steps = False
        return attempt.runs_local_steps

    def on_answers(self, answers: Sequence[tuple[Attempt, wire.ResultAnswer]]) -> set[Attempt]:
        """Act on the server's answers to turns that have local steps, and return the turns that go on."""
        going_on, begun, now = set(), [], time.monotonic()
        for attempt, answer in answers:
            waiting = self._unanswered.pop(attempt, None)
            if isinstance(waiting, LocalTurn) and answer.keeps_lease:
                going_on.add(attempt)
                attempt.outbox.reopen()
                if step := waiting.note_kept_lease(answer) and self._begin(waiting, now):
                    begun.append(step)
                else:
                    attempt.finish(waiting.ask_instead())
                continue

            attempt.stopped = True
            if isinstance(waiting, Attempt):
                self._finish_promotion(waiting, answer)
            elif waiting is not None:
                attempt.receipt.is_void = True

        self._start_handlers(begun)
        if begun and not self._is_watched:
            self._on_outbox_change(next(iter(going_on)))
        return going_on

    def note_stopped(self, attempt: Attempt) -> None:
        if attempt.handler in self._slow and time.monotonic() < attempt.received_at + _REPORT_SECONDS / 2:
            self._slow.discard(attempt.handler)

    def report_overdue(self, *, everything: bool = False) -> float | None:
        """Report the steps that have been unreported for too long. Return the seconds until the next check, if any."""
        now = time.monotonic()
        with self._lock:
            if everything or now >= self._check_at:
                self._check_at = now + _REPORT_SECONDS
                for step, unreported in list(self._unreported.items()):
                    if everything or now >= unreported.due_at:
                        if unreported.ended_at is None and now >= step.received_at + _REPORT_SECONDS:
                            self._slow.add(step.handler)
                        self._report_alone(step)
                    else:
                        self._check_at = min(self._check_at, unreported.due_at)
            self._is_watched = bool(self._unreported or self._unanswered)
            return max(self._check_at - now, 0) if self._is_watched else None

    def _may_begin(self, turn: LocalTurn, allowed_at: float) -> bool:
        attempt, now = turn.attempt, time.monotonic()
        turn_seconds = _FULL_TURN_SECONDS if self._slots.is_full else _TURN_SECONDS
        is_late = now > allowed_at + _TERMS_SECONDS or now > attempt.received_at + turn_seconds
        return not (is_late or turn.handler in self._slow or attempt.token.cancelled or self._slots.is_closed)

    def _begin(self, turn: LocalTurn, allowed_at: float) -> Attempt | None:
        attempt = turn.attempt
        with self._lock:
            if not self._may_begin(turn, allowed_at):
                return None
            step = Attempt(turn.begin_step(), self._on_step_change)
            step.context_source, step.expires_at, step.has_lease = attempt.task, attempt.expires_at, False
            self._unreported[step] = _Unreported(turn, step.received_at + _REPORT_SECONDS)
        return step

    def _on_step_change(self, step: Attempt) -> None:
        if step.has_lease:
            self._on_outbox_change(step)
        elif (unreported := self._unreported.get(step)) is None or unreported.ended_at is not None:
            return
        elif step.stopped:
            unreported.ended_at = now = time.monotonic()
            unreported.due_at = now + _REPORT_SECONDS
            unreported.turn.attempt.busy_seconds += step.busy_seconds
            self._on_turn_thread(partial(self._finish, step, unreported))
        elif step.outbox.has_more_than_logs:
            with self._lock:
                unreported.due_at = self._check_at = 0
            self._on_outbox_change(unreported.turn.attempt)

    def _finish(self, step: Attempt, unreported: _Unreported) -> None:
        """Report a step whose handler has ended, together with what the workflow's code does next, if possible."""
        turn, attempt, now = unreported.turn, unreported.turn.attempt, time.monotonic()
        with self._lock:
            if step not in self._unreported:
                return
            unreported.result = result = step.outbox.take_whole()
            if (
                result is None
                or not turn.can_predict(result)
                or now < self._slow_code.get(attempt.handler, 0)
            ):
                self._report_alone(step)
                return
            unreported.is_fed = True

        attempt.thread, seconds = threading.get_ident(), self._seconds_of(step, unreported)
        cpu_seconds = time.thread_time()
        try:
            with tracing.attempt_span(attempt.task) as span:
                message = turn.feed_output(result, seconds, (now - attempt.received_at) * self._clock_rate)
                tracing.note_result(span, message)
        except BaseException:
            # The next turn replays the code, and meets the error again if it lasts.
            attempt.receipt.is_void, message = True, turn.report(result, seconds)
        with self._lock:
            if self._unreported.pop(step, None) is None:
                if time.thread_time() - cpu_seconds > _REPORT_SECONDS / 2:
                    self._slow_code[attempt.handler] = time.monotonic() + _SLOW_CODE_SECONDS
                return
            if message.local_step.keeps_lease:
                self._unanswered[attempt] = turn
            else:
                attempt.stopped = True
        step.outbox.detach()
        attempt.outbox.close(message)

    def _seconds_of(self, step: Attempt, unreported: _Unreported) -> float:
        return ((unreported.ended_at or time.monotonic()) - step.received_at) * self._clock_rate

    def _report_alone(self, step: Attempt) -> None:
        """End the step's turn with the step's result or, if it has none that fits in one message, by promoting it."""
        unreported = self._unreported.pop(step)
        attempt, result = unreported.turn.attempt, unreported.result or step.outbox.take_whole()
        message = unreported.turn.report(result, self._seconds_of(step, unreported))
        if unreported.is_fed:
            # The instance will be ahead of what is reported, so it must not get the receipt for this message.
            attempt.receipt.is_void = True
        if result is None:
            # The secrets go now, in case the step is refused a lease and so can send nothing more.
            message.notes.secrets_json.extend(step.outbox.unsent_secrets())
            # The step takes over the turn's slot, so the turn counts as running until the server has answered.
            self._unanswered[attempt] = step
            self._slots.settle(granted=[step])
        else:
            attempt.stopped = True
            step.outbox.detach()
        attempt.outbox.close(message)

    def _finish_promotion(self, step: Attempt, answer: wire.ResultAnswer) -> None:
        if answer.step_lease_token:
            step.give_lease(answer.step_lease_token)
            self._on_outbox_change(step)
            # The step's task may have been ended from outside before the step had a slot to free.
            self._slots.settle(stopped=[step])
        else:
            step.interrupt(reason_for(answer.outcome))
            self._slots.settle(acknowledged=[step])
