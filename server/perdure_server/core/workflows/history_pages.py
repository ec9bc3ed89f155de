"""Turns a workflow's history into the records that a worker replays, a page at a time.

The core cannot read payloads, so it builds drafts that name the payloads they need. The caller reads those payloads
and finishes the drafts.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from perdure._shared.enums import StageStatus
from perdure.v1 import run_pb2
from perdure.v1 import workflow_pb2 as wire
from perdure_server.core import hints
from perdure_server.core.attempts import failures
from perdure_server.core.kinds.signal_wait import SignalWaitKind
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.payloads import Payload, PayloadKey
from perdure_server.core.workflows import history, snapshots

# The bytes allowed for a record's numbers, names and framing.
_RECORD_OVERHEAD = 48
# A page is kept small so that a long history blocks the commit loop only briefly at a time.
_RECORDS_PER_PAGE = 2_000


@dataclass(slots=True)
class Draft:
    """A history record whose payloads have yet to be read and filled in."""

    record: wire.HistoryRecord
    size: int
    payload: PayloadKey | None = None
    context: Sequence[PayloadKey] = ()
    entity_state: PayloadKey | None = None
    # False if the history began under version 1 of the workflow rules. Workers of the first release may replay such a
    # history, and they ignore hints. A newer worker that got the hints could read different values.
    sends_hints: bool = True

    def finish(self, payloads: Mapping[PayloadKey, str]) -> wire.HistoryRecord:
        """Fill the payloads into the record, and return it."""
        record, entry = self.record, self.record.entry
        if self.context:
            snapshots.restore(entry, self.context, payloads)
            if not self.sends_hints:
                entry.started.ClearField("values_hints")

        if self.entity_state:
            entry.started.entity.state_json = text = payloads[self.entity_state]
            entry.started.entity.state_hints = hints.of(text)
        if self.payload and record.HasField("step"):
            record.step.input_json = text = payloads[self.payload]
            record.step.input_hints = hints.of(text) if self.sends_hints else ""
        elif self.payload and entry.HasField("started"):
            entry.started.input_json = text = payloads[self.payload]
            entry.started.input_hints = hints.of(text) if self.sends_hints else ""
        elif self.payload and entry.step_ended.HasField("error"):
            _set_error(entry.step_ended, failures.from_payload(payloads[self.payload]))
        elif self.payload:
            entry.step_ended.output_json = text = payloads[self.payload]
            entry.step_ended.output_hints = hints.of(text) if self.sends_hints else ""
        return record


@dataclass(slots=True)
class Page:
    drafts: list[Draft]
    size: int

    def payload_keys(self) -> list[PayloadKey]:
        return [
            key for draft in self.drafts for key in (draft.payload, draft.entity_state, *draft.context) if key
        ]

    def records(self, payloads: Mapping[PayloadKey, str]) -> list[wire.HistoryRecord]:
        return [draft.finish(payloads) for draft in self.drafts]


def page(run: Run, stage: Stage, entries: int, steps: int, max_bytes: int, *, at_least_one: bool) -> Page:
    """Return the records that follow the first `entries` entries and `steps` steps, as many as fit in `max_bytes`."""
    found = Page([], 0)
    for draft in islice(_drafts(run, stage, max(entries, 0), max(steps, 0)), _RECORDS_PER_PAGE):
        if found.size + draft.size > max_bytes and (found.drafts or not at_least_one):
            break
        found.drafts.append(draft)
        found.size += draft.size
    return found


def first_drafts(run: Run, stage: Stage, entries: int, steps: int, count: int) -> list[Draft]:
    """Return the next `count` records, whatever their size.

    The run may be partly loaded. It needs only the next `count` steps, and the steps whose outcomes are in the next
    `count` entries.
    """
    return [draft for _, draft in zip(range(count), _drafts(run, stage, entries, steps), strict=False)]


def _drafts(run: Run, stage: Stage, entries: int, steps: int) -> Iterator[Draft]:
    """Yield the records in replay order: each entry, followed by the steps that the code asked for on that entry."""
    assert stage.workflow is not None
    sends_hints = stage.workflow.rules > 1
    while True:
        child = run.stages[stage.children[steps]] if steps < len(stage.children) else None
        if child is not None and child.step is not None and child.step.asked_at <= entries:
            steps += 1
            draft = _step_draft(run, child)
        elif entries < stage.workflow.entry_count:
            entries += 1
            draft = _entry_draft(run, stage, entries)
        else:
            return
        draft.sends_hints = sends_hints
        yield draft


def _step_draft(run: Run, child: Stage) -> Draft:
    step = child.step
    assert step is not None

    record = wire.HistoryRecord(
        step={
            "number": step.number,
            "kind": step.kind,
            "target": step.target,
            "stage": child.name,
            "place": step.place,
        }
    )
    # A child workflow that has continued as new has another input by now, but the record needs the original.
    kind = Payload.FIRST_INPUT if step.input_replaced else Payload.INPUT
    key = (run.id, child.position, kind.value) if step.input_size else None
    return Draft(record, record.ByteSize() + step.input_size + _RECORD_OVERHEAD, key)


def _entry_draft(run: Run, stage: Stage, number: int) -> Draft:
    workflow = stage.workflow
    assert workflow is not None
    draft = Draft(wire.HistoryRecord(), _RECORD_OVERHEAD)
    entry = draft.record.entry
    entry.number = number

    if number == 1:
        entry.started.seed = workflow.seed
        if workflow.rules > 1:
            entry.started.rules = workflow.rules
        draft.payload = (run.id, stage.position, Payload.INPUT.value) if stage.input_size else None
        draft.context = snapshots.payload_keys(run, stage, workflow)
        draft.size += stage.input_size + workflow.context_size * 4 // 3
        if run.labels or workflow.label_changes:
            entry.started.labels.update(run.labels_after(workflow.label_changes))
        entry.started.key = run.key or ""
        if (call := run.entity_call) is not None and stage.position == 0:
            entry.started.entity.method, entry.started.entity.method_exists = call.method, call.method_exists
            draft.entity_state = (run.id, 0, Payload.STATE.value) if call.state_size else None
            draft.size += call.state_size
        draft.size += entry.ByteSize()
    elif child := history.step_of(run, stage, number):
        _describe_outcome(run, child, draft)
    else:
        entry.cancelled.SetInParent()
        entry.cancelled.spared.extend(workflow.spared)
        draft.size += entry.ByteSize()

    time = entry.time
    time.seconds, time.nanos = divmod(round(history.time_of(run, stage, number) * 1e6) * 1000, 10**9)
    return draft


def _describe_outcome(run: Run, child: Stage, draft: Draft) -> None:
    """Fill in a step's outcome: its output, or else the first error of the step or of a stage that it appended."""
    assert child.step is not None
    ended = draft.record.entry.step_ended
    ended.step = child.step.number

    if child.status is StageStatus.COMPLETED and not child.failing:
        draft.payload = (run.id, child.position, Payload.OUTPUT.value)
        draft.size += child.output_size
        if isinstance(kind := child.kind, SignalWaitKind):
            ended.signal, ended.call = (
                (kind.taken_name or kind.signal) if kind.other_signals else "",
                kind.took_call,
            )
            ended.call_is_open = kind.taken in run.open_calls
            draft.size += ended.ByteSize()
        return

    failed = next((each for each in run.own_subtree(child) if each.status is StageStatus.FAILED), None)
    if failed is not None and failed.error:
        _set_error(ended, run_pb2.Error.FromString(failed.error))
        draft.payload = (run.id, failed.position, Payload.ERROR.value) if failed.error_size else None
        draft.size += failed.error_size or len(failed.error)


def _set_error(ended: wire.HistoryEntry.StepEnded, error: run_pb2.Error) -> None:
    ended.error.CopyFrom(error)
    ended.error.ClearField("traceback")
