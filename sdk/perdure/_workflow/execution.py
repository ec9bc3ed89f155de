"""One workflow's code, alive in memory. Live or in replay: feed one entry, run until idle, repeat."""

import asyncio
import contextvars
import sys
import time
from collections import deque
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from random import Random
from typing import Any

from perdure import _limits as limits
from perdure._codec import PLAIN, Codec, Packed
from perdure._enums import ErrorCode
from perdure._errors import Failure, HistoryMismatch
from perdure._handler import Handler
from perdure._worker.log import AttemptLogger
from perdure._worker.values import Values
from perdure._workflow.determinism import Guard
from perdure._workflow.loop import StepFuture, Timer, WorkflowLoop
from perdure._workflow.steps import Asked, describe
from perdure.v1 import pipeline_pb2, run_pb2
from perdure.v1 import workflow_pb2 as wire
from perdure.v1.worker_service_pb2 import Task

_EPOCH = datetime.fromtimestamp(0, UTC)
_DRAIN_ROUNDS = 100
_MET_AT = "_perdure_entry"

# Code that will not end when it is cancelled is kept for good, so that no collector runs it later.
_undying: list["Execution"] = []


class ContinueAsNew(BaseException):
    """Not an `Exception`, so that compensation does not take it for a failure."""

    def __init__(self, input: Packed) -> None:
        super().__init__()
        self.input = input


@dataclass(slots=True)
class Told:
    """What the code has said since it was last asked."""

    cancels: list[wire.CancelStep]
    patches: dict[str, int]
    logs: list[tuple[str, int]]
    secrets: list[str]


class Execution:
    def __init__(self, handler: Handler[Any, Any], run_id: str, scheduled_for: datetime | None) -> None:
        self.handler = handler
        self.run_id = run_id
        self.scheduled_for = scheduled_for

        # The version of the workflow rules that its history began with. An open run keeps its behaviour.
        self.rules = 1
        # How much of the history it has seen.
        self.entries = 0
        self.recorded_steps = 0
        self.replay_until = 0
        self.patches: dict[str, int] = {}

        self.unrecorded: deque[Asked] = deque()
        self.told = Told([], {}, [], [])
        self.was_cancelled = False
        self.is_broken = False
        self.busy_since: float | None = None
        self.main: asyncio.Task[Any] | None = None
        # None until the code asks for them.
        self.values_in_use: Values | None = None

        self._loop = WorkflowLoop(self)
        self._guard = Guard(handler)
        self._step_count = 0
        self._awaited: dict[int, StepFuture | Timer] = {}
        self._snapshot: Task | None = None
        self._muted = False
        self._last_timer_entry = 0
        self._has_replayed_writes = False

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
            self.values_in_use = Values(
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
        return self.main is not None and self.main.done()

    @property
    def error(self) -> BaseException | None:
        """What ended the code, if it did not return."""
        if self.main is None or not self.main.done():
            return None
        return asyncio.CancelledError() if self.main.cancelled() else self.main.exception()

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

    def met_at(self, error: BaseException | None) -> int:
        """The entry on which the code first met this error, or the one that it stems from."""
        seen = set()
        while error is not None and id(error) not in seen:
            seen.add(id(error))
            if isinstance(error, BaseExceptionGroup):
                return min(map(self.met_at, error.exceptions))
            if isinstance(error, TimeoutError) and self._last_timer_entry and not hasattr(error, _MET_AT):
                return self._last_timer_entry
            if hasattr(error, _MET_AT):
                return int(getattr(error, _MET_AT))
            error = error.__cause__ or error.__context__
        return self.entries

    def close(self) -> None:
        """Mute, cancel, drain. Whatever the code does now, even in a `finally`, comes to nothing."""
        self._muted, self.is_broken = True, False
        with self._guard:
            self._drain()

    def _drain(self) -> None:
        for _ in range(_DRAIN_ROUNDS):
            if not self._loop.tasks:
                self._loop.close_generators()
                self._loop.run_until_idle()
            if not self._loop.tasks:
                return
            for task in list(self._loop.tasks):
                task.cancel()
            self._end_awaits(list(self._awaited))
            self._loop.run_until_idle()
        _undying.append(self)

    # What the code calls, through the loop and the `workflow` object.

    def ask(self, kind: int, target: str, new: wire.NewStep, input_codec: Codec = PLAIN) -> StepFuture:
        """The future's result is the step's output, as a `Packed`."""
        number = self._record(kind, target, new, input_codec)
        waits_for_stop = kind == wire.STEP_KIND_HANDLER
        give_up = partial(self._give_up, number, forget=not waits_for_stop)
        future = self._awaited[number] = StepFuture(self._loop, give_up, waits_for_stop=waits_for_stop)
        return future

    def start_timer(self, timer: Timer, delay: float) -> None:
        if delay <= 0:
            self._loop.fire(timer)
        elif delay <= limits.LONGEST_SECONDS:
            new = wire.NewStep(stage=pipeline_pb2.Stage(name="sleep", sleep_seconds=delay))
            number = self._record(wire.STEP_KIND_SLEEP, "", new, PLAIN)
            self._awaited[number] = timer
            timer.on_cancel = partial(self._give_up, number, forget=True)

    def patched(self, patch_id: str) -> bool:
        if patch_id not in self.patches and not self.is_replaying and not self._muted:
            self.patches[patch_id] = self.told.patches[patch_id] = self.entries
        return patch_id in self.patches and self.entries >= self.patches[patch_id]

    def next_number(self) -> int:
        return next(self._loop.numbers)

    def note_handling(self, new: wire.NewStep) -> None:
        """A step that is made while an error is being handled may be its compensation."""
        if (handling := sys.exception()) is not None:
            vars(handling).setdefault(_MET_AT, self.met_at(handling))
            new.may_compensate = True

    def _record(self, kind: int, target: str, new: wire.NewStep, input_codec: Codec) -> int:
        self.note_handling(new)
        self._step_count += 1
        new.entry = self.entries
        if not self._muted:
            self.unrecorded.append(Asked(self._step_count, kind, target, new, input_codec))
        return self._step_count

    def _give_up(self, number: int, *, forget: bool) -> None:
        self.told.cancels.append(wire.CancelStep(step=number, entry=self.entries))
        if forget:
            self._awaited.pop(number, None)

    def _write_log(self, message: str, level: int, _time: float) -> None:
        if not self.is_replaying and not self._muted and len(self.told.logs) <= limits.LOG_LINES:
            if self.values_in_use is not None:
                self.values_in_use.mask_secrets()
            self.told.logs.append((limits.cut(message, limits.LOG_LINE_BYTES), level))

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
        if self._has_replayed_writes and entry.number > self.replay_until and self.values_in_use is not None:
            # What the code wrote until now was published when it first did.
            self.values_in_use.rebase()
        self._has_replayed_writes = entry.number <= self.replay_until

        self.entries = entry.number
        self._now_micros = entry.time.ToMicroseconds()
        match entry.WhichOneof("event"):
            case "started":
                self._begin(entry.started)
            case "step_ended":
                self._end_step(entry.step_ended)
            case _:
                self._cancel()
        self._loop.run_until_idle()

    def _begin(self, started: wire.HistoryEntry.Started) -> None:
        self._started_micros, self._seed = self._now_micros, started.seed
        self.rules = started.rules or 1
        self._guard.is_on = self.rules > 1
        # A copy, so that the whole reply in which it came need not be kept.
        if started.values_json or started.secrets_json:
            self._snapshot = Task(values_json=started.values_json, secrets_json=started.secrets_json)

        async def main(input_json: str, hints: str) -> Any:
            args, kwargs = self.handler._signature.bind(input_json, None, hints, rules=self.rules)
            return await self.handler.fn(*args, **kwargs)

        self.main = self._loop.create_task(
            main(started.input_json, started.input_hints), context=contextvars.Context()
        )

    def _end_step(self, ended: wire.HistoryEntry.StepEnded) -> None:
        awaited = self._awaited.pop(ended.step, None)
        if isinstance(awaited, Timer):
            self._last_timer_entry = self.entries
            self._loop.fire(awaited)
        elif awaited is None:
            return
        elif awaited.is_given_up or not ended.HasField("outcome"):
            awaited.end_cancelled()
        elif ended.HasField("error"):
            awaited.set_exception(self._failure(ended.error))
        else:
            awaited.set_result(Packed(ended.output_json, ended.output_hints))

    def _failure(self, error: run_pb2.Error) -> Failure:
        failure = Failure(
            error.message,
            code=ErrorCode.__members__.get(error.code, error.code),
            retryable=error.disposition == run_pb2.DISPOSITION_RETRYABLE,
            details=PLAIN.decode(error.details_json or "null", "details"),
        )
        setattr(failure, _MET_AT, self.entries)
        return failure

    def _cancel(self) -> None:
        """The cancellation goes down through the tasks first, so that none of them gets it twice."""
        assert self.main is not None
        self.was_cancelled = True
        stopped = list(self._awaited)
        self._loop.call_soon(self.main.cancel)
        self._loop.run_until_idle()

        while reached := [n for n in stopped if getattr(self._awaited.get(n), "is_given_up", False)]:
            self._end_awaits(reached)
            self._loop.run_until_idle()
        self._end_awaits(stopped)

    def _end_awaits(self, numbers: list[int]) -> None:
        for number in numbers:
            if isinstance(awaited := self._awaited.get(number), StepFuture):
                del self._awaited[number]
                awaited.end_cancelled()
