"""A workflow's history. It has no table: it is the workflow's steps, and the order in which they ended."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from perdure._enums import StageStatus
from perdure.v1 import run_pb2
from perdure.v1 import workflow_pb2 as wire
from perdure_server.core import stages
from perdure_server.core.model import NO_ENTRY, Run, Stage, Workflow
from perdure_server.core.moment import Moment, Payload, PayloadKey

# Room for a record's numbers, names and framing.
_RECORD_OVERHEAD = 48
_STALE_SECONDS = 1


def begin(run: Run, stage: Stage, moment: Moment) -> None:
    """Write the first entry, which holds the context as it is now."""
    seed = f"{moment.random.getrandbits(128):032x}"
    stage.workflow = Workflow(seed, moment.now, last_entry_at=moment.now, context_size=run.context_size)
    stage.is_workflow = True
    stage.forget_derived()
    if run.context_size:
        secrets = {key: text for key, text in run.context.secrets.items() if text is not None}
        moment.keep(run, stage, Payload.CONTEXT, json.dumps([run.context.values, secrets]))


def enter_outcome(run: Run, stage: Stage, moment: Moment) -> None:
    """A step has settled."""
    owner, step = run.parent_of(stage), stage.step
    assert owner is not None and owner.workflow is not None and step is not None
    if step.entry is not None:
        return

    # The code needs no word of a wait that it gave up, nor of how the steps ended that its own
    # cancellation stopped: it would begin to compensate, only to be cancelled in that.
    unspoken = (
        owner.workflow.cancel_entry == NO_ENTRY if stage.handler else stage.status is StageStatus.CANCELLED
    )
    if unspoken or owner.status.is_terminal:
        step.entry = NO_ENTRY
    else:
        step.entry, step.entry_at = _enter(run, owner, stage.position, moment)


def bring_up_to_date(run: Run, stage: Stage, moment: Moment) -> None:
    """After a pause or an outage, the entries that the code has yet to see take the present time.

    Its timers count from now, so `now()` must not be far behind.
    """
    workflow = stage.workflow
    assert workflow is not None
    unseen = range(workflow.consumed + 1, workflow.entry_count + 1)
    if not unseen or moment.now - _time_of(run, stage, unseen[0]) < _STALE_SECONDS:
        return

    workflow.last_entry_at = now = max(workflow.last_entry_at, moment.now)
    for number in unseen:
        child = _step_of(run, stage, number)
        if child is not None and child.step is not None:
            child.step.entry_at = now
            moment.touch(run, child)
        elif number == 1:
            workflow.started_at = now
        else:
            workflow.cancel_entry_at = now


def enter_cancellation(run: Run, stage: Stage, moment: Moment) -> None:
    """If the workflow is to be cancelled, and its steps have stopped, tell it."""
    workflow = stage.workflow
    if workflow is None or workflow.cancel_entry != NO_ENTRY:
        return

    if stage.stopping_steps is None:
        stage.stopping_steps = [child.position for child in run.at(stage.children) if child.handler]
    while stage.stopping_steps and run.stages[stage.stopping_steps[-1]].settled:
        stage.stopping_steps.pop()

    if not stage.stopping_steps:
        workflow.cancel_entry, workflow.cancel_entry_at = _enter(run, stage, None, moment)


def _enter(run: Run, owner: Stage, position: int | None, moment: Moment) -> tuple[int, float]:
    workflow = owner.workflow
    assert workflow is not None
    workflow.entry_count += 1
    workflow.last_entry_at = max(workflow.last_entry_at, moment.now)
    if owner.entries is not None:
        owner.entries.append(position)

    moment.touch(run, owner)
    if owner.status is StageStatus.SUSPENDED:
        stages.move(run, owner, StageStatus.READY, moment)
    return workflow.entry_count, workflow.last_entry_at


@dataclass(slots=True)
class Draft:
    """A record, but for the payloads that are still to be read."""

    record: wire.HistoryRecord
    size: int
    payload: PayloadKey | None = None
    context: PayloadKey | None = None

    def finish(self, payloads: Mapping[PayloadKey, str]) -> wire.HistoryRecord:
        record, entry = self.record, self.record.entry
        if self.context:
            values, secrets = json.loads(payloads[self.context])
            entry.started.values_json.update(values)
            entry.started.secrets_json.update(secrets)

        if self.payload and record.HasField("step"):
            record.step.input_json = payloads[self.payload]
        elif self.payload and entry.HasField("started"):
            entry.started.input_json = payloads[self.payload]
        elif self.payload:
            entry.step_ended.output_json = payloads[self.payload]
        return record


@dataclass(slots=True)
class Page:
    drafts: list[Draft]
    size: int

    def payload_keys(self) -> list[PayloadKey]:
        return [key for draft in self.drafts for key in (draft.payload, draft.context) if key]

    def records(self, payloads: Mapping[PayloadKey, str]) -> list[wire.HistoryRecord]:
        return [draft.finish(payloads) for draft in self.drafts]


def page(run: Run, stage: Stage, entries: int, steps: int, room: int, *, at_least_one: bool) -> Page:
    """The records that come after this many entries and steps, as far as they fit."""
    found = Page([], 0)
    for draft in _drafts(run, stage, max(entries, 0), max(steps, 0)):
        if found.size + draft.size > room and (found.drafts or not at_least_one):
            break
        found.drafts.append(draft)
        found.size += draft.size
    return found


def _drafts(run: Run, stage: Stage, entries: int, steps: int) -> Iterator[Draft]:
    assert stage.workflow is not None
    while True:
        child = run.stages[stage.children[steps]] if steps < len(stage.children) else None
        if child is not None and child.step is not None and child.step.asked_at <= entries:
            steps += 1
            yield _step_draft(run, child)
        elif entries < stage.workflow.entry_count:
            entries += 1
            yield _entry_draft(run, stage, entries)
        else:
            return


def _step_draft(run: Run, child: Stage) -> Draft:
    step = child.step
    assert step is not None

    record = wire.HistoryRecord(
        step={"number": step.number, "kind": step.kind, "target": step.target, "stage": child.name}
    )
    # A child workflow that has continued as new no longer has the input that it was asked with.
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
        draft.payload = (run.id, stage.position, Payload.INPUT.value) if stage.input_size else None
        draft.context = (run.id, stage.position, Payload.CONTEXT.value) if workflow.context_size else None
        draft.size += stage.input_size + workflow.context_size * 4 // 3
    elif child := _step_of(run, stage, number):
        _describe_outcome(run, child, draft)
    else:
        entry.cancelled.SetInParent()

    time, (seconds, micros) = entry.time, divmod(round(_time_of(run, stage, number) * 1e6), 1_000_000)
    time.seconds, time.nanos = seconds, micros * 1_000
    return draft


def _describe_outcome(run: Run, child: Stage, draft: Draft) -> None:
    assert child.step is not None
    ended = draft.record.entry.step_ended
    ended.step = child.step.number

    if child.status is StageStatus.COMPLETED and not child.failing:
        draft.payload = (run.id, child.position, Payload.OUTPUT.value)
        draft.size += child.output_size
    elif error := next(
        (each.error for each in run.own_subtree(child) if each.status is StageStatus.FAILED), None
    ):
        ended.error.CopyFrom(run_pb2.Error.FromString(error))
        ended.error.ClearField("traceback")
        draft.size += len(error)


def _time_of(run: Run, stage: Stage, number: int) -> float:
    assert stage.workflow is not None
    child = _step_of(run, stage, number)
    if child is not None and child.step is not None:
        return child.step.entry_at
    return stage.workflow.started_at if number == 1 else stage.workflow.cancel_entry_at


def _step_of(run: Run, stage: Stage, number: int) -> Stage | None:
    """The step that this entry is about, if any."""
    assert stage.workflow is not None
    if stage.entries is None:
        stage.entries = [None] * stage.workflow.entry_count
        for child in run.at(stage.children):
            if child.step is not None and child.step.entry:
                stage.entries[child.step.entry - 1] = child.position

    position = stage.entries[number - 1]
    return None if position is None else run.stages[position]
