"""Decides which entries a workflow's history gets, and in which order.

A history has no table of its own. Each step records the number of the entry that gives its outcome.

The code must see events in their order of arrival, even if its worker has fallen behind. But a signal can enter the
history only after the code has asked for it. So while the code has entries left to process and a signal is unread,
every outcome that arrived after that signal is delayed. Delayed outcomes are written one at a time, whenever the code
has caught up, which gives it the chance to ask for the signal first. Outcomes are also delayed while a child workflow
has yet to see an older signal, since the parent might react to them by cancelling that child.
"""

from collections.abc import Iterable
from heapq import heapify, heappop, heappush
from itertools import accumulate

from perdure._shared.enums import StageStatus
from perdure._shared.limits import CLEANUP_SLEEP_SECONDS
from perdure.v1.workflow_pb2 import STEP_KIND_SLEEP
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import transitions
from perdure_server.core.kinds.signal_wait import taken_by
from perdure_server.core.kinds.workflow import WorkflowKind
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.model.workflow import CancelState, Restart, Step, Workflow
from perdure_server.core.waits import taken_signals
from perdure_server.core.workflows import snapshots

_STALE_SECONDS = 1


def begin(run: Run, stage: Stage, rules: int, seed: str, started_at: float, ctx: DecisionContext) -> None:
    """Start a new history for the stage. Its first entry contains the run's context as it is now."""
    stage.workflow = Workflow(
        seed,
        started_at,
        last_entry_at=started_at,
        context_size=run.context_size,
        rules=rules,
        label_changes=run.label_changes,
    )
    # The workflow was asked to stop while it was continuing as new, so the new history inherits the request.
    if stage.stop_reason is not None:
        stage.workflow.request_cancel(ctx.now)
    WorkflowKind.adopt(stage).is_continuing = False
    stage.clear_caches()
    if run.context_size:
        snapshots.take(run, stage, stage.workflow, ctx)


def queue_outcome(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Queue a finished step's outcome for `review` to write to the history, or omit it if no code will read it."""
    owner, step = run.parent_of(stage), stage.step
    assert owner is not None and owner.workflow is not None and step is not None
    if not step.is_awaited:
        return

    # Two kinds of outcome are omitted. One is that of a cancelled wait. The other is that of a handler's step which
    # ends while the workflow is being cancelled, unless a stop spares it. The code would begin to
    # compensate for that step, and then be cancelled in the middle of doing so.
    if stage.kind.runs_handler:
        is_omitted = owner.workflow.cancel_state is CancelState.REQUESTED and stage.is_ended_by_stop
        # If the cancel entry has ended the code's wait for the step, a rerun of the step gives it nothing to read.
        is_omitted |= owner.workflow.has_cut_off(step)
    else:
        is_omitted = stage.status is StageStatus.CANCELLED
    if is_omitted or owner.status.is_terminal or owner.workflow.restart:
        omit_outcome(run, stage, ctx)
        return

    if step.given_up_at is not None:
        taken_signals.give_back_unused(run, stage, ctx)
    step.arrival = step.arrival or taken_by(stage) or run.signal_count + 0.5
    if owner.workflow.held_outcomes is not None:
        heappush(owner.workflow.held_outcomes, (step.arrival, stage.position))


def omit_outcome(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Leave the step's outcome out of the history, and give back any signals that the step consumed."""
    assert stage.step is not None
    stage.step.omit_entry()
    taken_signals.give_back_unused(run, stage, ctx)
    ctx.touch(run, stage)


def give_back_unseen_signals(run: Run, stage: Stage, workflow: Workflow, ctx: DecisionContext) -> None:
    """Give back the signals of the outcomes that the code has not seen, because it will get no more turns."""
    for child, step in run.steps_of(stage):
        if child.settled and step.is_awaited:
            omit_outcome(run, child, ctx)
        elif step.entry > workflow.consumed:
            taken_signals.give_back_unused(run, child, ctx)


def review(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Advance an open workflow after it or one of its steps has changed.

    This writes the outcomes and the cancel entry that are due, or schedules a restart once the steps have stopped.
    """
    workflow = stage.workflow
    assert workflow is not None
    if not workflow.restart:
        _write_outcomes(run, stage, workflow, ctx)
        if workflow.cancel_state is CancelState.REQUESTED and stage.status is StageStatus.SUSPENDED:
            _write_cancellation(run, stage, workflow, ctx)
    elif stage.status is StageStatus.PENDING:
        # A pending rerun has halted the workflow, and will reset it. The workflow's own restart must not come first.
        return
    elif workflow.restart != Restart.RERUN and run.children_have_settled(stage):
        # A workflow that has been asked to stop does not wait for its retry delay.
        due_at = ctx.now if stage.stop_reason else max(workflow.restart_at, ctx.now)
        transitions.move(run, stage, StageStatus.RETRY_SCHEDULED, ctx, due_at=due_at)


def retract(run: Run, stage: Stage, number: int, ctx: DecisionContext) -> bool:
    """Remove an entry that no accepted turn has seen, and return whether it was removed.

    The entry of a clean-up step, a shielded step or a step that outlasts a stop is never removed.
    """
    workflow, child = stage.workflow, step_of(run, stage, number)
    assert workflow is not None and workflow.entries is not None
    if child is None or child.step is None or child.step.is_protected or number <= workflow.consumed:
        return False
    if child.outlasts_stop:
        return False

    # Later outcomes are removed too, so that they don't overtake this one. Only the steps that a stop does not end
    # keep their entries.
    later = list(run.at(position for position in workflow.entries[number:] if position is not None))
    del workflow.entries[number - 1 :]
    for each in later:
        assert each.step is not None
        if each.is_ended_by_stop:
            omit_outcome(run, each, ctx)
        else:
            workflow.entries.append(each.position)
            each.step.set_entry(len(workflow.entries))
            ctx.touch(run, each)
    workflow.entry_count, workflow.entry_times = len(workflow.entries), None
    workflow.history_version += 1
    run.graph_version += 1
    omit_outcome(run, child, ctx)
    return True


def refresh_entry_times(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Give the entries that the code has yet to see the current time, if they are old, as after a pause or outage.

    The code's new timers count from the current time, so `workflow.now()` must not lag far behind. Only the first
    unseen entry's stored time has to change, because each later entry is read as no earlier than the entry before it.
    """
    workflow = stage.workflow
    assert workflow is not None
    first = workflow.consumed + 1
    if first > workflow.entry_count or ctx.now - time_of(run, stage, first) < _STALE_SECONDS:
        return

    workflow.last_entry_at = now = max(workflow.last_entry_at, ctx.now)
    assert workflow.entry_times is not None
    workflow.entry_times[first - 1 :] = [now] * (workflow.entry_count - workflow.consumed)
    child = step_of(run, stage, first)
    if child is not None and child.step is not None:
        child.step.entry_at = now
        ctx.touch(run, child)
    elif first == 1:
        workflow.started_at = now
    else:
        workflow.cancel_entry_at = now


def set_time_of_last(workflow: Workflow, step: Step, time: float) -> None:
    """Change the time of the last entry, which is this step's. It must not come before the previous entry's."""
    step.entry_at = workflow.last_entry_at = time
    if workflow.entry_times is not None:
        workflow.entry_times[-1] = time


def _write_outcomes(run: Run, stage: Stage, workflow: Workflow, ctx: DecisionContext) -> None:
    """Write the queued outcomes to the history in order of arrival, stopping at one that would overtake a signal."""
    if workflow.held_outcomes is None:
        workflow.held_outcomes = [
            (step.arrival, child.position)
            for child, step in run.steps_of(stage)
            if child.settled and step.is_awaited
        ]
        heapify(workflow.held_outcomes)

    is_stopping = workflow.cancel_state is CancelState.REQUESTED

    # `batch` is the `arrival` of the handler's result that was just written. Other handlers' results with the same
    # arrival have no signal between them, and are written with it. Otherwise each result of a wide fan-out would take a
    # turn.
    batch = None
    while workflow.held_outcomes:
        arrival, position = workflow.held_outcomes[0]
        child = run.stages[position]
        assert child.step is not None
        # A workflow that is being stopped gets no more signals. An outcome that arrived after an unread signal
        # would overtake that signal, so it is omitted.
        is_cut_off = is_stopping and child.is_ended_by_stop and run.unread.has_before(arrival)
        if child.step.is_awaited and is_cut_off:
            omit_outcome(run, child, ctx)
        elif child.step.is_awaited:
            is_behind = stage.status is not StageStatus.SUSPENDED and not workflow.is_idle
            if (
                is_behind
                and not (child.kind.runs_handler and arrival == batch)
                and run.unread.has_before(arrival)
            ):
                return
            if run.descendant_signal_waits and _is_child_behind(run, stage, arrival):
                return
            number, child.step.entry_at = _append_entry(run, stage, position, ctx)
            child.step.set_entry(number)
            ctx.touch(run, child)
            batch = arrival if child.kind.runs_handler else None
        heappop(workflow.held_outcomes)


def _is_child_behind(run: Run, stage: Stage, arrival: float) -> bool:
    """Return whether a descendant workflow that is not stalled has yet to see a signal from before `arrival`."""
    waits, seen = run.descendant_signal_waits.get(stage.position, {}), []
    is_behind = False
    for position in waits:
        wait = run.stages.get(position)
        reader = wait and run.parent_of(wait)
        taken = wait and taken_by(wait)
        if not (wait and taken and reader and _has_yet_to_see(reader, wait)):
            seen.append(position)
        elif is_behind := taken < arrival and not (reader.workflow and reader.workflow.stalls):
            break

    for position in seen:
        del waits[position]
    if not waits:
        run.descendant_signal_waits.pop(stage.position, None)
    return is_behind


def _has_yet_to_see(reader: Stage, wait: Stage) -> bool:
    """Return whether the workflow `reader` is still running, and has not yet seen the outcome of its step `wait`."""
    workflow, step = reader.workflow, wait.step
    if workflow is None or step is None or workflow.restart or reader.status.is_terminal:
        return False
    return step.is_awaited or step.entry > workflow.consumed


def _write_cancellation(run: Run, stage: Stage, workflow: Workflow, ctx: DecisionContext) -> None:
    """Write the cancel entry, unless a step that must end first is still open.

    The workflow must be SUSPENDED. Its code has then seen every entry, so it has asked for all its clean-up steps.
    """
    # An outcome that is still delayed came before the cancel, which would end the code's wait for it.
    if workflow.held_outcomes:
        return
    if workflow.stopping_steps is None:
        workflow.stopping_steps = list(stage.children)
    while workflow.stopping_steps:
        child = run.stages[workflow.stopping_steps[-1]]
        if not child.settled and child.step is not None and _delays_cancellation(workflow, child, child.step):
            return
        workflow.stopping_steps.pop()

    spared = [(child, step) for child, step in run.steps_of(stage) if step.is_shielded and not child.settled]
    workflow.spared = [step.number for _, step in spared]
    workflow.unstopped += [child.position for child, _ in spared if child.kind.runs_handler]
    workflow.cancel_state = CancelState.WRITTEN
    workflow.cancel_entry, workflow.cancel_entry_at = _append_entry(run, stage, None, ctx)


def _delays_cancellation(workflow: Workflow, child: Stage, step: Step) -> bool:
    """Return whether the cancel entry must wait for this step to settle."""
    if step.kind == STEP_KIND_SLEEP:
        return step.is_cleanup and (child.deadline or 0) <= workflow.asked_to_stop_at + CLEANUP_SLEEP_SECONDS
    return step.is_cleanup or ((child.kind.runs_handler or child.kind.outlasts_stop) and not step.is_shielded)


def _append_entry(run: Run, owner: Stage, position: int | None, ctx: DecisionContext) -> tuple[int, float]:
    """Add an entry for the step at `position`, or the cancel entry if that is None, and wake the workflow.

    Return the entry's number and time.
    """
    workflow = owner.workflow
    assert workflow is not None
    workflow.entry_count += 1
    workflow.is_idle = False
    workflow.last_entry_at = max(workflow.last_entry_at, ctx.now)
    if workflow.entries is not None:
        workflow.entries.append(position)
    if workflow.entry_times is not None:
        workflow.entry_times.append(workflow.last_entry_at)

    ctx.touch(run, owner)
    if owner.status is StageStatus.SUSPENDED:
        transitions.move(run, owner, StageStatus.READY, ctx)
    return workflow.entry_count, workflow.last_entry_at


def time_of(run: Run, stage: Stage, number: int) -> float:
    """Return the time of the entry with this number."""
    workflow = stage.workflow
    assert workflow is not None
    if workflow.entry_times is None:
        index(stage, run.at(stage.children))
    assert workflow.entry_times is not None
    return workflow.entry_times[number - 1]


def step_of(run: Run, stage: Stage, number: int) -> Stage | None:
    """Return the step whose outcome this entry gives, or None for the first entry and the cancel entry."""
    workflow = stage.workflow
    assert workflow is not None
    if workflow.entries is None:
        index(stage, run.at(stage.children))
    assert workflow.entries is not None
    position = workflow.entries[number - 1]
    return None if position is None else run.stages[position]


def index(stage: Stage, children: Iterable[Stage]) -> None:
    """Build a workflow's cached lists of entries and times from its steps. The times are made never to decrease."""
    workflow = stage.workflow
    assert workflow is not None
    entries: list[int | None] = [None] * workflow.entry_count
    times = [workflow.started_at] + [workflow.cancel_entry_at] * (workflow.entry_count - 1)
    for child in children:
        if child.step is not None and child.step.entry:
            entries[child.step.entry - 1], times[child.step.entry - 1] = child.position, child.step.entry_at
    workflow.entries, workflow.entry_times = entries, list(accumulate(times, max))
