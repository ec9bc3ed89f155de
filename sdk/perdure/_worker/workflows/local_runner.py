"""Runs the local steps of a worker's turns, and reports each one in time. See `local_turn.py`.

A local step goes round three threads. Its handler runs as any handler does. A turn's thread then feeds the output to
the workflow's code, and queues the report. The thread that receives the answer begins the next step.

A step that takes long is *promoted*: it is reported while it is still running, and becomes an ordinary attempt with a
lease of its own. The server can then show it, cancel it and time it out.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from perdure._worker.attempt import Attempt
from perdure._worker.leases.renewer import reason_for
from perdure._worker.served_app import ServedHandler
from perdure._worker.slots import Slots
from perdure._worker.workflows.local_turn import LocalHandler, LocalTurn
from perdure._worker.workflows.turns import Turns
from perdure.v1 import worker_service_pb2 as wire

_PROMOTE_SECONDS = 0.05
# A step begins only this soon after the server allowed it, since the run may have been paused or cancelled meanwhile.
_TERMS_SECONDS = 0.1
# A turn begins no step after this long, so that other stages get its slot, and other workers get a share of its steps.
_TURN_SECONDS = 0.5
# A finished step waits at most this long for the workflow's code, and is then reported alone. That workflow's code is
# not waited for again for `_SLOW_CODE_SECONDS`, since each such wait ends in a replay.
_CODE_SECONDS, _SLOW_CODE_SECONDS = 0.5, 60


@dataclass(slots=True)
class _Unreported:
    """A local step that has begun."""

    turn: LocalTurn
    # Set once the handler has ended.
    seconds: float | None = None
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
            if each.handler.slots is None and LocalHandler.can_be(each.offer)
        }
        # The handlers whose latest attempt was slow. Their steps are dispatched, which spreads them over the workers.
        self._slow: set[str] = set()
        # By workflow: the time until which its steps are reported without waiting for its code.
        self._slow_code: dict[str, float] = {}

        # Whichever thread takes a step out of `_unreported`, under this lock, reports it.
        self._lock = threading.Lock()
        self._unreported: dict[Attempt, _Unreported] = {}
        # By the turn's attempt: the turn that asked to keep its lease, or the step that is being promoted.
        self._unanswered: dict[Attempt, LocalTurn | Attempt] = {}

    def take_over(self, attempt: Attempt, result: wire.Result) -> bool:
        """Begin the step that a turn's result asks for, if it can be local. If so, the caller must not send that."""
        turn = LocalTurn.of(attempt, result, self._turns, self._possible)
        if turn is None or not self._may_begin(turn, attempt.received_at):
            return False

        if (message := turn.store_first()) is not None:
            self._unanswered[attempt] = turn
            attempt.outbox.close(message)
        elif step := self._begin(turn, attempt.received_at):
            self._start_handlers([step])
        else:
            return False
        return True

    def on_answers(self, answers: Sequence[tuple[Attempt, wire.ResultAnswer]]) -> set[Attempt]:
        """Act on the server's answers to local steps, and return the turns that go on."""
        going_on, begun, now = set(), [], time.monotonic()
        for attempt, answer in answers:
            waiting = self._unanswered.pop(attempt, None)
            if isinstance(waiting, LocalTurn) and answer.keeps_lease:
                going_on.add(attempt)
                attempt.outbox.reopen()
                is_allowed = answer.HasField("local_steps") and waiting.renew(answer.local_steps)
                if step := is_allowed and self._begin(waiting, now):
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
        return going_on

    def note_stopped(self, attempt: Attempt) -> None:
        if attempt.handler in self._slow and time.monotonic() < attempt.received_at + _PROMOTE_SECONDS / 2:
            self._slow.discard(attempt.handler)

    def report_overdue(self, *, everything: bool = False) -> float | None:
        """Report the steps that have been unreported for too long. Return the seconds until the next check, if any."""
        now = time.monotonic()
        with self._lock:
            for step, unreported in list(self._unreported.items()):
                age = now - step.received_at
                if age < _PROMOTE_SECONDS and not everything:
                    return (
                        _PROMOTE_SECONDS - age
                        if step is next(iter(self._unreported))
                        else _PROMOTE_SECONDS / 2
                    )
                if unreported.seconds is None:
                    self._slow.add(step.handler)
                    self._report_alone(step)
                elif everything or age > _CODE_SECONDS:
                    self._report_alone(step)
            return _PROMOTE_SECONDS if self._unreported or self._unanswered else None

    def _may_begin(self, turn: LocalTurn, allowed_at: float) -> bool:
        attempt, now = turn.attempt, time.monotonic()
        is_late = now > allowed_at + _TERMS_SECONDS or now > attempt.received_at + _TURN_SECONDS
        return not (is_late or turn.handler in self._slow or attempt.token.cancelled or self._slots.is_closed)

    def _begin(self, turn: LocalTurn, allowed_at: float) -> Attempt | None:
        attempt = turn.attempt
        with self._lock:
            if not self._may_begin(turn, allowed_at):
                return None
            step = Attempt(turn.begin_step(), self._on_step_change)
            step.context_source, step.expires_at, step.has_lease = attempt.task, attempt.expires_at, False
            is_first = not self._unreported
            self._unreported[step] = _Unreported(turn)
        # Wake the reporter, whose thread checks for overdue steps. It stays awake while a turn awaits an answer.
        if is_first and allowed_at == attempt.received_at:
            self._on_outbox_change(attempt)
        return step

    def _on_step_change(self, step: Attempt) -> None:
        if step.has_lease:
            self._on_outbox_change(step)
        elif step.stopped and (unreported := self._unreported.get(step)) and unreported.seconds is None:
            unreported.seconds = time.monotonic() - step.received_at
            self._on_turn_thread(partial(self._finish, step, unreported))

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

        attempt.thread, rate = threading.get_ident(), self._clock_rate
        seconds = (unreported.seconds or 0) * rate
        try:
            message = turn.go_on(result, seconds, (now - attempt.received_at) * rate)
        except BaseException:
            # The instance has been dropped. The next turn replays the code, and meets the error again if it lasts.
            message = turn.report(result, seconds)
        with self._lock:
            if self._unreported.pop(step, None) is None:
                self._slow_code[attempt.handler] = time.monotonic() + _SLOW_CODE_SECONDS
                return
            if message.local_step.keeps_lease:
                self._unanswered[attempt] = turn
            else:
                attempt.stopped = True
        step.outbox.detach()
        attempt.outbox.close(message)

    def _report_alone(self, step: Attempt) -> None:
        """End the step's turn with the step's result or, if it has none that fits in one message, by promoting it."""
        unreported = self._unreported.pop(step)
        attempt = unreported.turn.attempt
        seconds = (unreported.seconds or time.monotonic() - step.received_at) * self._clock_rate
        result = unreported.result or step.outbox.take_whole()
        if unreported.is_fed:
            # The instance will be ahead of what is reported, so it must not get the receipt for this message.
            attempt.receipt.is_void = True
        if result is None:
            # The step takes over the turn's slot, so the turn counts as running until the server has answered.
            self._unanswered[attempt] = step
            self._slots.settle(granted=[step])
        else:
            attempt.stopped = True
            step.outbox.detach()
        attempt.outbox.close(unreported.turn.report(result, seconds))

    def _finish_promotion(self, step: Attempt, answer: wire.ResultAnswer) -> None:
        if answer.step_lease_token:
            step.give_lease(answer.step_lease_token)
            self._on_outbox_change(step)
        else:
            step.interrupt(reason_for(answer.outcome))
            self._slots.settle(acknowledged=[step])
