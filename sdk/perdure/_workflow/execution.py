"""One workflow's code, alive in memory. Live or in replay: feed one entry, run until idle, repeat."""

import asyncio
import contextvars
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from random import Random
from typing import Any

from perdure import _limits as limits
from perdure._codec import PLAIN, Codec, Packed
from perdure._errors import HistoryMismatch, InvalidRequest
from perdure._handler import Handler
from perdure._worker.log import AttemptLogger
from perdure._worker.values import Values
from perdure._workflow import cleanup, defaults
from perdure._workflow.determinism import Guard
from perdure._workflow.endings import Ending
from perdure._workflow.errors import Origin, Origins
from perdure._workflow.futures import StepFuture, Timer, WorkflowTask
from perdure._workflow.leftovers import Leftovers
from perdure._workflow.loop import WorkflowLoop
from perdure._workflow.patches import Patches
from perdure._workflow.scopes import Scope
from perdure._workflow.steps import WAITS_FOR_OUTSIDE, Asked, OpenStep, describe
from perdure._workflow.unawaited import Unawaited
from perdure._workflow.values import WorkflowValues
from perdure.v1 import pipeline_pb2
from perdure.v1 import workflow_pb2 as wire
from perdure.v1.worker_service_pb2 import Task

_EPOCH = datetime.fromtimestamp(0, UTC)
_DRAIN_ROUNDS = 100

# Code that will not end when it is cancelled is kept for good, so that no collector runs it later.
_undying: list["Execution"] = []


@dataclass(slots=True)
class Told:
    """What the code has said since it was last asked."""

    cancels: list[wire.CancelStep] = field(default_factory=list)
    shielded: list[int] = field(default_factory=list)
    refused_signals: list[wire.RefusedSignal] = field(default_factory=list)
    filled: list[wire.FilledPayload] = field(default_factory=list)
    patches: dict[str, int] = field(default_factory=dict)
    logs: list[tuple[str, int]] = field(default_factory=list)
    secrets: list[str] = field(default_factory=list)


class Execution:
    def __init__(self, handler: Handler[Any, Any], run_id: str, scheduled_for: datetime | None) -> None:
        self.handler = handler
        self.run_id = run_id
        self.scheduled_for = scheduled_for

        # The version of the workflow rules that its history began with. An open run keeps its behaviour.
        self.rules = 1
        # How much of the history it has seen, and what accepted turns had seen and published.
        self.entries = 0
        self.recorded_steps = 0
        self.replay_until = 0
        self.published: Mapping[str, int] = {}

        self.loop = WorkflowLoop(self)
        self.main: WorkflowTask | None = None
        self.ending = Ending(self)
        self.leftovers = Leftovers(self)
        self.unawaited = Unawaited()
        self.patches = Patches()
        # None until the code asks for them.
        self.values_in_use: Values | None = None

        self.unrecorded: deque[Asked] = deque()
        self.told = Told()
        self.step_count = 0
        # Counts the steps with an effect, and the tasks, that the code has made.
        self.act_count = 0
        self.was_cancelled = False
        self.is_broken = False
        self.busy_since: float | None = None

        self._guard = Guard(handler)
        self._open: dict[int, OpenStep] = {}
        self._origins = Origins()
        # The last entry on which a task that was being cancelled made a step with an effect.
        self._cancelled_task_acted_at = 0
        self._values_checked_at = 0
        self._mismatch: str | None = None
        self._snapshot: Task | None = None
        self._has_shields = False
        self._muted = False

    @cached_property
    def log(self) -> AttemptLogger:
        return AttemptLogger(f"perdure.workflow.{self.handler.name}", self._write_log)

    @cached_property
    def random(self) -> Random:
        return Random(self._seed)

    @cached_property
    def uuids(self) -> Random:
        return Random(f"uuid {self._seed}")

    @property
    def values(self) -> Values:
        if self.values_in_use is None:
            kind = WorkflowValues if self.rules > 1 else Values
            self.values_in_use = kind(
                self._snapshot or Task(), lambda secret: self.told.secrets.append(secret)
            )
        return self.values_in_use

    @property
    def now(self) -> datetime:
        return _EPOCH + timedelta(microseconds=self._now_micros)

    @property
    def is_replaying(self) -> bool:
        return self.entries <= self.replay_until

    @property
    def has_ended(self) -> bool:
        return self.ending.is_complete

    @property
    def elapsed(self) -> float:
        return (self._now_micros - self._started_micros) / 1e6

    def read(self, record: wire.HistoryRecord) -> None:
        """Take the history's next record. Raises `HistoryMismatch` if the code does not fit it."""
        if record.HasField("step"):
            self._match(record.step)
        elif not self.has_ended:
            self.busy_since = time.monotonic()
            try:
                with self._guard:
                    self._feed(record.entry)
            finally:
                self.busy_since = None
                self._guard.raise_mistake()

    def origin_of(self, error: BaseException, scope: Scope | None = None) -> Origin:
        return self._origins.of(error, Origin(self.entries, scope or self.loop.scope, self.act_count))

    def has_compensated(self, origin: Origin) -> bool:
        """Whether the code did anything in reaction to an error, as against going on with other work."""
        return (
            origin.was_compensated
            or self._cancelled_task_acted_at >= origin.entry
            or any(scope.acted_at > origin.known_at for scope in origin.scope.lineage())
        )

    def close(self) -> None:
        """Mute, cancel, drain. Whatever the code does now, even in a `finally`, comes to nothing."""
        self._muted, self.is_broken, self.loop.is_halted = True, False, False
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
            self._end_awaits(list(self._open))
            self.loop.run_until_idle()
        _undying.append(self)

    # What the code calls, through the loop and the `workflow` object.

    def prepare(self, new: wire.NewStep, kind: int, target: str) -> None:
        """The code has made a step. Another task may await it, so what depends on this task is noted now."""
        values = self.values_in_use
        if isinstance(values, WorkflowValues) and (
            values.is_touched or self._values_checked_at < self.entries
        ):
            self.check_values()

        scope = self.loop.scope
        new.may_compensate = self.note_act(scope, has_effect=kind not in WAITS_FOR_OUTSIDE)
        new.place = scope.next_step_place(target)
        # A wait for someone outside has no work to finish, and could hold up a cancel for ever.
        new.cleanup = scope.is_cleaning_up and kind not in WAITS_FOR_OUTSIDE

    def note_act(self, scope: Scope, *, has_effect: bool) -> bool:
        """The running task makes a step, a sleep or a task. Return whether that may be compensation."""
        handling = sys.exception()
        scope.note_cleanup(handling is not None or cleanup.is_in_finally(sys._getframe(2)))
        if (task := self.loop.current_task) is not None:
            task.passes_on = None

        if has_effect:
            scope.acted_at = self.act_count = self.act_count + 1
        if isinstance(handling, asyncio.CancelledError):
            self._cancelled_task_acted_at = self.entries if has_effect else self._cancelled_task_acted_at
        elif handling is not None:
            self.origin_of(handling).was_compensated |= has_effect
        return scope.is_cleaning_up

    def ask(self, kind: int, target: str, new: wire.NewStep, input_codec: Codec) -> StepFuture:
        """The future's result is the history's `StepEnded`."""
        # The step may have been made before the error that is being handled now.
        if sys.exception() is not None and not new.may_compensate:
            new.may_compensate = self.note_act(self.loop.scope, has_effect=kind not in WAITS_FOR_OUTSIDE)
            new.cleanup = kind not in WAITS_FOR_OUTSIDE

        waits_for_stop = kind == wire.STEP_KIND_HANDLER
        give_up = partial(self.give_up, self.step_count + 1, forget=not waits_for_stop)
        future = StepFuture(self.loop, give_up, waits_for_stop=waits_for_stop)
        self._record(OpenStep(future, kind, self.loop.scope, new.cleanup), target, new, input_codec)
        return future

    def start_timer(self, timer: Timer, delay: float, *, is_sleep: bool) -> None:
        if delay <= 0:
            self.loop.fire(timer)
        elif delay <= limits.LONGEST_SECONDS:
            scope, stage = self.loop.scope, pipeline_pb2.Stage(name="sleep", sleep_seconds=delay)
            is_cleanup = is_sleep and self.note_act(scope, has_effect=False)
            new = wire.NewStep(stage=stage, cleanup=is_cleanup, place=scope.next_step_place(""))
            self._record(OpenStep(timer, wire.STEP_KIND_SLEEP, scope, is_cleanup, is_sleep), "", new, PLAIN)
            timer.on_cancel = partial(self.give_up, self.step_count, forget=True)

    def give_up(self, number: int, *, forget: bool = False) -> None:
        self.told.cancels.append(wire.CancelStep(step=number, entry=self.entries))
        if forget:
            self._open.pop(number, None)

    def shield(self, scope: Scope) -> None:
        """The steps of this task, and of those that it starts, go on through a cancel."""
        if self.rules > 1 and not scope.is_shielded:
            scope.is_shielded = self._has_shields = True
            for number, step in self._open.items() if scope.has_steps else ():
                self._shield_step(number, step)

    def patched(self, patch_id: str) -> bool:
        may_record = not self.is_replaying and not self._muted
        answer, is_new = self.patches.answer(patch_id, self.entries, may_record=may_record)
        if is_new:
            self.told.patches[patch_id] = self.entries
        return answer

    def check_values(self) -> None:
        if isinstance(self.values_in_use, WorkflowValues):
            self._values_checked_at = self.entries
            self.values_in_use.check()

    def keep_defaults(self, codec: Codec, payload: Packed, value: Any) -> None:
        """The code has read the present entry's payload as `value`, and may have made up defaults for it."""
        try:
            filled = defaults.filled(codec, payload, value) if codec.has_default_factories else None
        except InvalidRequest as error:
            # A run of the first release goes on as it did.
            if self.rules > 1:
                self.stall(
                    f"made up a default that can't be stored for its replays ({error}); send that field"
                )
            return
        if filled is not None:
            self.told.filled.append(
                wire.FilledPayload(entry=self.entries, value_json=filled.json, value_hints=filled.hints)
            )

    def stall(self, why: str) -> None:
        """Stop the code where it is, without raising anything in it that it could catch."""
        self._mismatch = self._mismatch or f"workflow {self.handler.name!r} {why}"
        self.loop.is_halted = not self._muted

    def _record(self, step: OpenStep, target: str, new: wire.NewStep, input_codec: Codec) -> None:
        self.step_count += 1
        self._open[self.step_count] = step
        step.scope.note_step()
        if self._has_shields:
            self._shield_step(self.step_count, step)

        new.entry = self.entries
        if not self._muted:
            self.unrecorded.append(Asked(self.step_count, step.kind, target, new, input_codec))

    def _shield_step(self, number: int, step: OpenStep) -> None:
        if step.may_be_shielded and not step.is_shielded and step.scope.is_under_shield:
            step.is_shielded = True
            self.told.shielded.append(number)

    def _write_log(self, message: str, level: int, _time: float) -> None:
        if not self.is_replaying and not self._muted and len(self.told.logs) <= limits.LOG_LINES:
            if self.values_in_use is not None:
                self.values_in_use.mask_secrets()
            self.told.logs.append((limits.cut(message, limits.LOG_LINE_BYTES), level))

    # What the end of the code does to its tasks.

    def protected_scopes(self, after: int = 0) -> Iterator[Scope]:
        """The scopes of the open steps, with numbers above `after`, that are to finish before the workflow ends."""
        numbers = range(after + 1, self.step_count + 1) if after else self._open
        for step in map(self._open.get, numbers):
            if step is not None and not step.is_given_up:
                # Code that ends by itself does not wait for a signal or an approval that a shielded task awaits.
                is_kept = step.is_shielded and (self.was_cancelled or step.kind not in WAITS_FOR_OUTSIDE)
                if step.is_cleanup or is_kept:
                    yield step.scope

    def cancel_task(self, task: WorkflowTask) -> None:
        """The server holds compensation back until cancelled steps have stopped, so no await needs to."""
        cancelled_before = len(self.told.cancels)
        self.loop.call_soon(task.cancel)
        self.loop.run_until_idle()
        while cancels := self.told.cancels[cancelled_before:]:
            cancelled_before += len(cancels)
            self._end_awaits([each.step for each in cancels])
            self.loop.run_until_idle()

    def end_given_up_awaits(self) -> None:
        while given_up := [number for number, step in self._open.items() if step.is_given_up]:
            self._end_awaits(given_up)
            self.loop.run_until_idle()

    # What the history does to the code.

    def _match(self, recorded: wire.RecordedStep) -> None:
        asked = self.unrecorded.popleft() if self.unrecorded else None
        if asked is not None:
            difference = asked.difference(recorded)
        else:
            difference = "the code now ends before it" if self.has_ended else "the code no longer asks for it"

        if difference is not None:
            raise HistoryMismatch(
                f"workflow {self.handler.name!r} does not fit its history at step {recorded.number}, "
                f"{recorded.stage!r} ({describe(recorded.kind, recorded.target)}): {difference}"
            )
        self.recorded_steps += 1

    def _feed(self, entry: wire.HistoryEntry) -> None:
        self.entries = entry.number
        self._now_micros = entry.time.ToMicroseconds()
        match entry.WhichOneof("event"):
            case "started":
                self._begin(entry.started)
            case "step_ended":
                self._end_step(entry.step_ended)
            case "cancelled":
                self._cancel(entry.cancelled)
            case _:
                raise self._too_new("an event of a kind")
        self.loop.run_until_idle()

        assert self.main is not None
        if self._mismatch is None:
            self.leftovers.review()
            self.ending.review(self.main)
        if self._mismatch is not None:
            raise HistoryMismatch(self._mismatch)
        if self.entries == self.replay_until:
            self._finish_replay()

    def _finish_replay(self) -> None:
        # What the code has written until now was published when it first did.
        if self.values_in_use is not None:
            self.values_in_use.rebase()
        # Steps that are missing, or an error, say more about changed code than the two checks below.
        if self.rules > 1 and not self.ending.is_failure:
            self.patches.check_replay(self.handler.name, self.handler._retired_patches)
            if self.published and isinstance(self.values, WorkflowValues):
                self.values.check_replay(self.handler.name, self.published)

    def _too_new(self, what: str) -> HistoryMismatch:
        return HistoryMismatch(
            f"the history of workflow {self.handler.name!r} has {what} that this release of Perdure does not "
            "know; upgrade the worker"
        )

    def _begin(self, started: wire.HistoryEntry.Started) -> None:
        if started.rules > limits.WORKFLOW_RULES:
            raise self._too_new("a version of the workflow rules")
        self._started_micros, self._seed = self._now_micros, started.seed
        self.rules = started.rules or 1
        self._guard.is_on = self.rules > 1
        # A copy, so that the whole reply in which it came need not be kept.
        if started.values_json or started.secrets_json:
            self._snapshot = Task(values_json=started.values_json, secrets_json=started.secrets_json)

        async def main(input: Packed) -> Any:
            signature = self.handler._signature
            args, kwargs = signature.bind(input.json, None, input.hints, rules=self.rules)
            if input.json and signature.takes_input:
                self.keep_defaults(signature.input, input, next(iter([*args, *kwargs.values()])))
            return await self.handler.fn(*args, **kwargs)

        input = Packed(started.input_json, started.input_hints)
        self.main = self.loop.create_task(main(input), context=contextvars.Context())

    def _end_step(self, ended: wire.HistoryEntry.StepEnded) -> None:
        step = self._open.pop(ended.step, None)
        if step is None:
            return
        if isinstance(step.awaited, Timer):
            self._origins.last_timer_entry = self.entries
            self.loop.fire(step.awaited)
        elif step.is_given_up or not ended.HasField("outcome"):
            step.awaited.end_cancelled()
        else:
            step.awaited.set_result(ended)

    def _cancel(self, cancelled: wire.HistoryEntry.Cancelled) -> None:
        """The cancellation goes down through the tasks first, so that none of them gets it twice."""
        assert self.main is not None
        self.was_cancelled = True
        self.unawaited.note_interruption()
        spared = set(cancelled.spared)
        stopped = [number for number in self._open if number not in spared]
        if not self.main.was_stopped:
            self.loop.call_soon(self.main.cancel)
        self.loop.run_until_idle()

        while reached := [n for n in stopped if n in self._open and self._open[n].is_given_up]:
            self._end_awaits(reached)
            self.loop.run_until_idle()
        self._end_awaits(stopped)

    def _end_awaits(self, numbers: list[int]) -> None:
        for number in numbers:
            step = self._open.get(number)
            if step is not None and isinstance(step.awaited, StepFuture):
                del self._open[number]
                step.awaited.end_cancelled()
