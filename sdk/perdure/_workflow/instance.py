"""One workflow's code, alive in memory. Live or in replay: feed one entry, run until idle, repeat."""

import contextvars
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property
from random import Random
from typing import Any

from perdure._context.values import Values
from perdure._definitions.handler import Handler
from perdure._payloads.codec import Codec, Packed
from perdure._shared import limits, truncation
from perdure._shared.errors import HistoryMismatch, InvalidRequest
from perdure._util.worker_log import AttemptLogger
from perdure._workflow.determinism import Guard
from perdure._workflow.ending import Ending
from perdure._workflow.event_loop.futures import WorkflowTask
from perdure._workflow.event_loop.loop import WorkflowLoop
from perdure._workflow.failures.compensation import Reactions
from perdure._workflow.failures.unhandled import Leftovers
from perdure._workflow.history import generated_defaults
from perdure._workflow.history.patches import Patches
from perdure._workflow.history.pending_steps import Asked, describe
from perdure._workflow.history.renamed_fields import Renames
from perdure._workflow.steps.open_steps import OpenSteps
from perdure._workflow.steps.unawaited import Unawaited
from perdure._workflow.values import WorkflowValues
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
        self.open_steps = OpenSteps(self)
        self.reactions = Reactions(self)
        self.ending = Ending(self)
        self.leftovers = Leftovers(self)
        self.unawaited = Unawaited()
        self.patches = Patches()
        self.renames = Renames()
        # None until the code asks for them.
        self.values_in_use: Values | None = None

        self.unrecorded: deque[Asked] = deque()
        self.told = Told()
        self.was_cancelled = False
        self.is_broken = False
        # It has been evicted, so nothing that its code does counts.
        self.is_muted = False
        self.busy_since: float | None = None

        self._guard = Guard(handler)
        self._values_checked_at = 0
        self._mismatch: str | None = None
        self._snapshot: Task | None = None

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

    def close(self) -> None:
        """Mute, cancel, drain. Whatever the code does now, even in a `finally`, comes to nothing."""
        self.is_muted, self.is_broken, self.loop.is_halted = True, False, False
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
        _undying.append(self)

    # What the code calls, through the loop and the `workflow` object.

    def patched(self, patch_id: str) -> bool:
        may_record = not self.is_replaying and not self.is_muted
        answer, is_new = self.patches.answer(patch_id, self.entries, may_record=may_record)
        if is_new:
            self.told.patches[patch_id] = self.entries
        return answer

    def check_values(self, *, only_if_used: bool = False) -> None:
        """With `only_if_used`, they are checked once for each entry, and again if the code has fetched one since."""
        values = self.values_in_use
        if isinstance(values, WorkflowValues) and (
            not only_if_used or values.is_touched or self._values_checked_at < self.entries
        ):
            self._values_checked_at = self.entries
            values.check()

    async def refuse_renamed_fields(
        self, what: str, source: str, codec: Codec, payload: Packed, value: Any
    ) -> None:
        """The code has read a payload as `value`. If that lost a stored value, stall and never return."""
        if self.rules > 1 and (
            loss := self.renames.loss(source, codec, payload, value, is_replaying=self.is_replaying)
        ):
            self.stall(f"would lose part of {what}: {loss}")
            await self.loop.create_future()

    def keep_defaults(self, codec: Codec, payload: Packed, value: Any) -> None:
        """The code has read the present entry's payload as `value`, and may have made up defaults for it."""
        try:
            filled = generated_defaults.filled(codec, payload, value) if codec.has_default_factories else None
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
        self.loop.is_halted = not self.is_muted

    def _write_log(self, message: str, level: int, _time: float) -> None:
        if not self.is_replaying and not self.is_muted and len(self.told.logs) <= limits.LOG_LINES:
            if self.values_in_use is not None:
                self.values_in_use.mask_secrets()
            self.told.logs.append((truncation.cut(message, limits.LOG_LINE_BYTES), level))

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
                self.open_steps.end(entry.step_ended)
            case "cancelled":
                assert self.main is not None
                self.was_cancelled = True
                self.unawaited.note_interruption()
                self.open_steps.cancel_code(self.main, set(entry.cancelled.spared))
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
            self._snapshot = Task(
                values_json=started.values_json,
                secrets_json=started.secrets_json,
                values_hints=started.values_hints,
            )

        async def main(input: Packed) -> Any:
            signature = self.handler._signature
            args, kwargs = signature.bind(input.json, None, input.hints, rules=self.rules)
            if input.json and signature.takes_input:
                value = next(iter([*args, *kwargs.values()]))
                await self.refuse_renamed_fields("its input", "", signature.input, input, value)
                self.keep_defaults(signature.input, input, value)
            return await self.handler.fn(*args, **kwargs)

        input = Packed(started.input_json, started.input_hints)
        self.main = self.loop.create_task(main(input), context=contextvars.Context())
