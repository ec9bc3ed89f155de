"""A workflow's history. It has no table: it is the workflow's steps, and the order in which they ended."""

import json

from perdure._enums import StageStatus
from perdure_server.core import stages
from perdure_server.core.model import NO_ENTRY, Run, Stage, Workflow
from perdure_server.core.moment import Moment, Payload

_STALE_SECONDS = 1


def begin(run: Run, stage: Stage, rules: int, moment: Moment) -> None:
    """Write the first entry, which holds the context as it is now."""
    seed = f"{moment.random.getrandbits(128):032x}"
    stage.workflow = Workflow(
        seed, moment.now, last_entry_at=moment.now, context_size=run.context_size, rules=rules
    )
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
    if not unseen or moment.now - time_of(run, stage, unseen[0]) < _STALE_SECONDS:
        return

    workflow.last_entry_at = now = max(workflow.last_entry_at, moment.now)
    for number in unseen:
        child = step_of(run, stage, number)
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


def time_of(run: Run, stage: Stage, number: int) -> float:
    """The time of the entry with this number."""
    assert stage.workflow is not None
    child = step_of(run, stage, number)
    if child is not None and child.step is not None:
        return child.step.entry_at
    return stage.workflow.started_at if number == 1 else stage.workflow.cancel_entry_at


def step_of(run: Run, stage: Stage, number: int) -> Stage | None:
    """The step that this entry is about, if any."""
    assert stage.workflow is not None
    if stage.entries is None:
        stage.entries = [None] * stage.workflow.entry_count
        for child in run.at(stage.children):
            if child.step is not None and child.step.entry:
                stage.entries[child.step.entry - 1] = child.position

    position = stage.entries[number - 1]
    return None if position is None else run.stages[position]
