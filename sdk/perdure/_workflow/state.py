"""The state that all the parts of a workflow instance share."""

import sys
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from random import Random
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp

from perdure._context import chunks
from perdure._context.logger import AttemptLogger
from perdure._context.values import Values
from perdure._definitions.entity_state import EntityState
from perdure._definitions.handler import Handler
from perdure._payloads.codec import Codec, Packed
from perdure._shared import limits, truncation
from perdure._shared.errors import Failure, InvalidRequest
from perdure._workflow import finally_blocks
from perdure._workflow.event_loop.futures import WorkflowTask
from perdure._workflow.event_loop.loop import WorkflowLoop
from perdure._workflow.history import generated_defaults
from perdure._workflow.history.patches import Patches
from perdure._workflow.history.pending_steps import PendingStep
from perdure._workflow.history.renamed_fields import RenamedFields
from perdure._workflow.labels import WorkflowLabels
from perdure._workflow.values import WorkflowValues
from perdure.v1 import workflow_pb2 as wire
from perdure.v1.worker_service_pb2 import NewChunk, Task

_EPOCH = datetime.fromtimestamp(0, UTC)
_MOST_CHUNK_BYTES, _CHUNK_OVERHEAD = 8 * limits.MIB, 32


@dataclass(slots=True)
class TurnOutput:
    """What the code has produced, other than new steps, since the last turn's result was built."""

    cancels: list[wire.CancelStep] = field(default_factory=list)
    # The numbers of the steps that have come under an `asyncio.shield`.
    shielded: list[int] = field(default_factory=list)
    refused_signals: list[wire.RefusedSignal] = field(default_factory=list)
    # Payloads whose generated defaults are to be stored. See `generated_defaults`.
    filled: list[wire.FilledPayload] = field(default_factory=list)
    # By patch id: the entry at which the code first called `workflow.patched`.
    patches: dict[str, int] = field(default_factory=dict)
    logs: list[tuple[str, int]] = field(default_factory=list)
    secrets: list[str] = field(default_factory=list)
    # By the number of the step that took each call: its reply or its refusal.
    answers: dict[int, Packed | Failure] = field(default_factory=dict)
    # The labels that the code has set, with None for each that it has deleted.
    labels: dict[str, str | None] = field(default_factory=dict)
    chunks: list[NewChunk] = field(default_factory=list)
    # About how many bytes of a result the chunks take.
    chunk_bytes: int = 0

    @property
    def is_full(self) -> bool:
        """Whether the turn should end before its next history entry, so that its result stays small."""
        return self.chunk_bytes > limits.BATCH_BYTES // 2


class WorkflowState:
    """How far a workflow's code has come in its history, and what the code has produced since the last turn."""

    def __init__(
        self, handler: Handler[Any, Any], run_id: str, scheduled_for: datetime | None, loop: WorkflowLoop
    ) -> None:
        self.handler = handler
        self.run_id = run_id
        self.scheduled_for = scheduled_for
        self.loop = loop
        # The signature of the workflow's function or, once it is known, of the entity's method.
        self.signature = handler._signature
        self.key: str | None = None
        # If the workflow is a call of an entity: the entity's state.
        self.entity: EntityState | None = None
        # The task that runs the workflow's function. None until the history's first entry has been read.
        self.main: WorkflowTask | None = None

        # The version of the SDK's workflow behaviour that the history began with, and under which it is
        # always replayed. Version 1 is that of the first release.
        self.rules = 1
        # The number of the latest entry that the code has been given.
        self.entries = 0
        # That entry's time, in microseconds since 1970.
        self.now_micros = 0
        # How many of the code's steps have been matched with the history, or sent in a turn's result.
        self.recorded_steps = 0
        # The number of the last entry that an accepted turn had seen. Up to this entry, the code is replaying.
        self.replay_until = 0
        # By key: the checksums of the context values that accepted turns have written.
        self.published: Mapping[str, int] = {}

        self.patches = Patches()
        self.renamed_fields = RenamedFields()
        # None until the code first uses `workflow.values`.
        self.values_in_use: Values | None = None

        # The steps that the code has started and that are not recorded yet, in order of number.
        self.pending_steps: deque[PendingStep] = deque()
        self.output = TurnOutput()
        # Why the workflow must stall, or None. The first reason is kept.
        self.stall_reason: str | None = None
        # The code has been given a history entry that cancels the workflow.
        self.was_cancelled = False
        # The server has asked the workflow to stop, though the code may not have seen that yet.
        self.is_stopping = False
        # The instance is being discarded, so nothing that its code still does is recorded.
        self.is_evicted = False

        # The code now gives some recorded step a different place, so a new step's place may already be in use.
        self.has_moved_steps = False

        self._values_checked_at = 0
        self._snapshot: Task | None = None
        self._first_labels: Mapping[str, str] = {}

    @cached_property
    def log(self) -> AttemptLogger:
        return AttemptLogger(f"perdure.workflow.{self.handler.name}", self._write_log)

    @cached_property
    def random(self) -> Random:
        return Random(self._seed)

    @cached_property
    def uuids(self) -> Random:
        return Random(f"uuid {self._seed}")

    @cached_property
    def labels(self) -> WorkflowLabels:
        return WorkflowLabels(self._first_labels, self._write_label)

    @property
    def values(self) -> Values:
        if self.values_in_use is None:
            kind = partial(WorkflowValues, on_write=self._note_write) if self.rules > 1 else Values
            self.values_in_use = kind(
                self._snapshot or Task(), lambda secret: self.output.secrets.append(secret)
            )
        return self.values_in_use

    def _note_write(self) -> None:
        """Count a write to the context as a use of the task's signal, unless a `finally` block is only tidying up."""
        task = self.loop.current_task
        if task and task.forwarded_step is not None and not finally_blocks.is_in_finally(sys._getframe()):
            self.loop.note_effect()

    @property
    def now(self) -> datetime:
        self.loop.was_clock_read = True
        return _EPOCH + timedelta(microseconds=self.now_micros)

    @property
    def is_replaying(self) -> bool:
        return self.entries <= self.replay_until

    @property
    def is_recording(self) -> bool:
        """Whether what the code does now is new, and so has to be sent to the server."""
        return not self.is_replaying and not self.is_evicted

    def start(self, started: wire.HistoryEntry.Started, time: Timestamp) -> None:
        """Take what the code begins with, such as its random seed and its context, from the history's first entry."""
        self._started_micros, self._seed = time.ToMicroseconds(), started.seed
        self.rules = started.rules or 1
        self.key = started.key or None
        if started.labels:
            self._first_labels = dict(started.labels)
        # The context is copied, so that the whole reply in which it came need not be kept in memory.
        if started.values_json or started.secrets_json:
            self._snapshot = Task(
                values_json=started.values_json,
                secrets_json=started.secrets_json,
                values_hints=started.values_hints,
            )

    def advance_to(self, entry: wire.HistoryEntry) -> None:
        """Make this entry the latest, and move the workflow's clock to its time."""
        self.entries = entry.number
        self.now_micros = entry.time.ToMicroseconds()
        self.loop.elapsed = (self.now_micros - self._started_micros) / 1e6

    def patched(self, patch_id: str) -> bool:
        answer, is_new = self.patches.answer(patch_id, self.entries, may_record=self.is_recording)
        if is_new:
            self.output.patches[patch_id] = self.entries
        return answer

    def emit(self, value: Any, stream: str) -> None:
        text, size = chunks.encode(value, stream)
        if not self.is_recording or self.stall_reason is not None:
            return
        if self.values_in_use is not None:
            self.values_in_use.mask_secrets()
        self.output.chunks.append(NewChunk(stream=stream, value_json=text, entry=self.entries))
        self.output.chunk_bytes += size + len(stream) + _CHUNK_OVERHEAD
        if self.output.chunk_bytes > _MOST_CHUNK_BYTES:
            self.stall("has emitted over 8 MiB without awaiting a step; emit that much from a handler")

    def check_values(self, *, only_if_used: bool = False) -> None:
        """Raise `InvalidRequest` if the code has mutated a context value so that it can't be stored.

        With `only_if_used`, the check is skipped if it has already run for this history entry and the code
        has not fetched or set a mutable value since.
        """
        values = self.values_in_use
        if isinstance(values, WorkflowValues) and (
            not only_if_used or values.is_touched or self._values_checked_at < self.entries
        ):
            self._values_checked_at = self.entries
            values.check()

    async def refuse_renamed_fields(
        self, what: str, source: str, codec: Codec, payload: Packed, value: Any
    ) -> None:
        """If reading `payload` as `value` lost a stored field to a rename, stall the workflow and never return."""
        if self.rules > 1 and (
            loss := self.renamed_fields.loss(source, codec, payload, value, is_replaying=self.is_replaying)
        ):
            self.stall(f"would lose part of {what}: {loss}")
            await self.loop.create_future()

    def keep_defaults(self, codec: Codec, payload: Packed, value: Any, *, is_state: bool = False) -> None:
        """If reading the latest entry's `payload` as `value` generated defaults, send them to be stored for replays."""
        try:
            filled = generated_defaults.filled(codec, payload, value) if codec.has_default_factories else None
        except InvalidRequest as error:
            # The first release (workflow rules version 1) ignored this error, so a run that began then goes on.
            if self.rules > 1:
                self.stall(
                    f"made up a default that can't be stored for its replays ({error}); send that field"
                )
            return
        if filled is not None:
            self.output.filled.append(
                wire.FilledPayload(
                    entry=self.entries,
                    value_json=filled.json,
                    value_hints=filled.hints,
                    entity_state=is_state,
                )
            )

    @property
    def stalls_on_error(self) -> bool:
        return self.handler._stalls_on_error and not (self.is_stopping or self.was_cancelled)

    def stall(self, why: str) -> None:
        """Stall the workflow. The code stops where it is, and no exception is raised that it could catch."""
        self.stall_reason = self.stall_reason or f"workflow {self.handler.name!r} {why}"
        self.loop.is_halted = not self.is_evicted

    def _write_label(self, key: str, value: str | None) -> None:
        if self.is_recording:
            self.output.labels[key] = value

    def _write_log(self, message: str, level: int, _time: float) -> None:
        if self.is_recording and len(self.output.logs) <= limits.LOG_LINES:
            if self.values_in_use is not None:
                self.values_in_use.mask_secrets()
            self.output.logs.append((truncation.cut(message, limits.LOG_LINE_BYTES), level))
