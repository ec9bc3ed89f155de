"""Plans and applies a retry or a rerun of workflows: how far each history is rewound, and which steps run again.

A workflow resumes from the entry at which it failed or was cancelled, and keeps the steps that had finished. If its
code has compensated since that entry, the work of those steps has been undone, so a retry starts the workflow
afresh, and a rerun is refused unless it is forced or names the workflow.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf

from perdure._shared.enums import AttemptOutcome, ErrorCode, StageStatus
from perdure._shared.errors import Conflict
from perdure.v1.run_pb2 import Error
from perdure.v1.workflow_pb2 import STEP_KIND_HANDLER, STEP_KIND_SLEEP, STEP_KIND_START
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import transitions
from perdure_server.core.kinds.run_request import RunRequestKind
from perdure_server.core.kinds.signal_wait import SignalWaitKind, taken_by
from perdure_server.core.kinds.workflow import WorkflowKind
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage, StopReason
from perdure_server.core.model.workflow import CancelState, EntryState, Step, Workflow
from perdure_server.core.payloads import Payload
from perdure_server.core.rerun import resetting
from perdure_server.core.waits import taken_signals
from perdure_server.core.workflows import compensations, emitted_chunks


@dataclass
class Plan:
    """The changes that a retry or a rerun will make. Planning changes no run, so a refusal leaves no trace."""

    run: Run
    force: bool
    # Whether a workflow that failed and then compensated starts afresh. An automatic retry sets this, since it
    # cannot ask an operator.
    restarts_compensated: bool = False
    # The stages that become PENDING and start afresh.
    resets: list[Stage] = field(default_factory=list)
    # For each workflow to rewind, the first entry that its code will no longer have seen.
    rewinds: dict[Stage, int] = field(default_factory=dict)
    # The steps to remove, because the code asked for them on or after their workflow's entry in `rewinds`.
    removals: list[Stage] = field(default_factory=list)
    # The removed stages whose effects must not happen again. See `resetting.remove`.
    preserved: set[Stage] = field(default_factory=set)
    # The steps whose failures stand, because the code has cleaned up after them. See `_cleaned_up_after`.
    standing_failures: set[Stage] = field(default_factory=set)
    # The steps that lose their entries, so that their workflows await them again.
    reopened: set[Stage] = field(default_factory=set)
    # Child workflows that start afresh with the input that their parent gave them.
    restarted_children: list[Stage] = field(default_factory=list)
    # Workflows whose code failed on its cancel entry. They keep that entry, so their code is cancelled again.
    still_cancelled: set[Stage] = field(default_factory=set)

    def retry(self, stage: Stage) -> None:
        """Plan to run a failed or cancelled stage again. A workflow resumes from its history where it can."""
        workflow = stage.workflow
        was_cancelled = stage.status is StageStatus.CANCELLED or (stage.in_workflow and _saw_cancel(stage))
        if workflow is None:
            self.resets.append(stage)
        elif was_cancelled and not stage.in_workflow:
            if stage.children and not self.force:
                raise Conflict(
                    f"workflow {stage.name!r} was cancelled, and may have compensated; "
                    "name its stage, or use force, to start it afresh"
                )
            self.resets.append(stage)
        elif _failed_to_compensate(stage):
            self.still_cancelled.add(stage)
            self._rewind(stage, workflow.failed_at, preserve_effects=True)
        elif not compensation(stage, self.run.at(stage.children)):
            self._rewind(stage, _resume_point(self.run, stage), preserve_effects=True)
        elif was_cancelled or self.restarts_compensated:
            self.resets.append(stage)
            if stage in self.reopened:
                self.restarted_children.append(stage)
        else:
            self._rewind(stage, _resume_point(self.run, stage))

    def name(self, stage: Stage) -> None:
        """Plan to start afresh the stage that an operator named.

        Each workflow above that stage is rewound to where its code was still awaiting it.
        """
        if stage.step is not None and stage.step.kind == STEP_KIND_START:
            raise Conflict(f"step {stage.name!r} started a separate run; rerun that one")
        self.resets.append(stage)

        child, owner = stage, self.run.parent_of(stage)
        while owner is not None and child.in_workflow:
            if child.step is not None and (workflow := owner.workflow) is not None:
                self.reopened.add(child)
                if entry := _first_entry_without(owner, workflow, child.step):
                    self._rewind(owner, entry)
                elif not self.force and _is_given_up_by_stop(workflow, child, is_named=child is stage):
                    raise Conflict(
                        f"workflow {owner.name!r} is being stopped, and may be compensating for step {child.name!r}; "
                        "try again when it has ended"
                    )
            child, owner = owner, self.run.parent_of(owner)

    def _rewind(self, owner: Stage, entry: int, *, preserve_effects: bool = False) -> None:
        """Plan to rewind a workflow to just before `entry`, and to redo the awaited steps that have no result."""
        self.rewinds[owner] = entry
        steps = list(self.run.steps_of(owner))

        later = [child for child, step in steps if step.asked_at >= entry]
        if preserve_effects:
            self._preserve_effects(later)
            self.standing_failures.update(_cleaned_up_after(steps, entry))
        elif later and not self.force:
            raise Conflict(
                f"workflow {owner.name!r} went on to start step {later[0].name!r}, perhaps to compensate; "
                "name its own stage to start it afresh, or use force to go on from there as if the earlier "
                "steps had not been undone"
            )
        elif owner.may_have_local_step and not self.force:
            raise Conflict(
                f"workflow {owner.name!r} may have started another step, which its worker has yet to report; "
                "try again, or use force to go on as if it had not"
            )
        self.removals += later

        if owner in self.still_cancelled:
            return

        for child, step in steps:
            if (
                step.asked_at < entry
                and child not in self.reopened
                and child not in self.standing_failures
                and not _was_ended_by_cancellation(owner, step, entry)
                and (_lacks_result(child, step, entry) or _is_timeout(owner, step, entry))
            ):
                self._redo(child, step)

    def _preserve_effects(self, removed: list[Stage]) -> None:
        """Mark removed steps and their descendants as not to be repeated, except workflows that have compensated."""
        unvisited = list(removed)
        while unvisited:
            stage = unvisited.pop()
            # A step with `compensates=False`, such as an alert about the failure, should run again if the failure
            # repeats.
            if stage.step is not None and stage.step.undoes_nothing:
                continue
            has_ended_well = stage.status is StageStatus.COMPLETED and not _saw_cancel(stage)
            if stage.workflow is None or has_ended_well:
                self.preserved.update(self.run.subtree(stage))
            elif not compensation(stage, self.run.at(stage.children)):
                self.preserved.add(stage)
                unvisited += self.run.at(stage.children)

    def _redo(self, child: Stage, step: Step) -> None:
        """Plan to run a step again or, if the step itself completed, those of its descendants that did not."""
        if step.kind == STEP_KIND_START:
            raise Conflict(
                f"step {child.name!r} could not start its run; name the workflow's stage to start afresh"
            )

        self.reopened.add(child)
        if child.status is StageStatus.COMPLETED and child.failing:
            for each in self.run.own_subtree(child):
                if each.status in (StageStatus.FAILED, StageStatus.CANCELLED):
                    self.retry(each)
        else:
            self.retry(child)


def _first_entry_without(owner: Stage, workflow: Workflow, step: Step) -> int | None:
    """Return the first entry at which the code no longer awaited this step, or None if it still does.

    The code stops awaiting a step when it gets the outcome, cancels the step, or ends.
    """
    entries = [step.entry, step.given_up_at]
    has_ended = owner.status.is_terminal or workflow.restart
    if has_ended and not 0 < step.entry <= workflow.consumed:
        entries.append(workflow.cancel_entry or workflow.failed_at or workflow.consumed + 1)
    return min(filter(None, entries), default=None)


def _is_given_up_by_stop(workflow: Workflow, child: Stage, *, is_named: bool) -> bool:
    """Return whether an open workflow is being stopped, so that its code would never get this step's new outcome."""
    assert child.step is not None
    if child.step.kind == STEP_KIND_SLEEP:
        return False
    # Until the cancel entry is written, the workflow waits for a child to compensate. A rerun may help that along, by
    # naming one of the child's steps, or the child itself if it has stalled.
    if workflow.cancel_state is CancelState.REQUESTED:
        return is_named and child.is_ended_by_stop and not (child.workflow and child.workflow.stalls)
    return workflow.has_cut_off(child.step)


def _saw_cancel(stage: Stage) -> bool:
    """Return whether the workflow's code got `CancelledError`, for any reason but its own timeout or a limit."""
    workflow = stage.workflow
    return workflow is not None and workflow.has_seen_cancel and stage.stop_reason != StopReason.FAIL


def _failed_to_compensate(stage: Stage) -> bool:
    """Return whether a cancelled run's workflow failed on its cancel entry. A rerun must keep that entry."""
    is_own_stage = not stage.in_workflow and stage.stop_reason == StopReason.CANCEL
    return (
        is_own_stage
        and stage.workflow is not None
        and stage.workflow.cancel_state is not CancelState.NONE
        and stage.workflow.failed_at == stage.workflow.cancel_entry
    )


def _stopped_at(stage: Stage) -> int:
    """Return the entry on which the code met the failure or the cancellation that ended it."""
    workflow = stage.workflow
    assert workflow is not None
    entry = workflow.failed_at or workflow.consumed + 1
    # A child workflow, or a workflow that timed out or reached a limit, resumes from before its cancel entry. The
    # top-level workflow of a cancelled run keeps that entry, and resumes the compensation that failed.
    if workflow.cancel_entry and (stage.in_workflow or stage.stop_reason == StopReason.FAIL):
        return min(entry, workflow.cancel_entry)
    return entry


def _resume_point(run: Run, stage: Stage) -> int:
    """Return the entry from which the workflow resumes.

    That is where the code failed or was cancelled, or earlier if a step failed to start its separate run. The pipeline
    of such a step is not stored, so the code must ask for the step again.
    """
    entry = _stopped_at(stage)
    unstarted = (
        step.asked_at
        for child, step in run.steps_of(stage)
        if step.kind == STEP_KIND_START and _lacks_result(child, step, entry)
    )
    return min(entry, min(unstarted, default=entry))


def compensation(stage: Stage, steps: Iterable[Stage]) -> Stage | None:
    """Return the first step with an effect that the code ran in reaction to its failure or cancellation, if any."""
    workflow = stage.workflow
    assert workflow is not None
    entry = _stopped_at(stage)
    if workflow.uncompensated and entry == workflow.failed_at:
        return None

    reactions = (
        child
        for child in steps
        if (step := child.step) is not None
        and step.asked_at >= entry
        and (step.is_cleanup or not step.is_shielded)
        and _may_have_undone(child, step)
    )
    return next(reactions, None)


def _may_have_undone(child: Stage, step: Step) -> bool:
    """Return whether the step has had an effect, which may have undone that of an earlier step."""
    if isinstance(child.kind, RunRequestKind):
        return not step.undoes_nothing and (child.kind.was_sent or child.status is StageStatus.COMPLETED)
    return (
        step.kind in (STEP_KIND_HANDLER, STEP_KIND_START)
        and not step.undoes_nothing
        and (child.attempt_count > 0 or child.status is StageStatus.COMPLETED)
    )


def _cleaned_up_after(steps: list[tuple[Stage, Step]], entry: int) -> list[Stage]:
    """Return the steps that failed after `entry`, and whose failures led the code to run clean-up steps.

    Another task can meet such a failure while the workflow is already failing. Its clean-up is not repeated, so the
    step must not run again either. It could acquire something that nothing would then release.
    """
    led_to_cleanup = {
        step.asked_at for child, step in steps if step.is_cleanup and _may_have_undone(child, step)
    }
    failed = []
    for child, step in sorted(steps, key=lambda each: each[1].entry, reverse=True):
        if step.entry <= entry or step.entry not in led_to_cleanup:
            continue
        if step.may_compensate:
            led_to_cleanup.add(step.asked_at)
        if step.given_up_at is not None:
            led_to_cleanup.add(step.given_up_at)
        elif child.status is StageStatus.FAILED:
            failed.append(child)
    return failed


def _lacks_result(child: Stage, step: Step, entry: int) -> bool:
    """Return whether the code still awaits this step at `entry`, and the step has no result to give it."""
    was_over = bool(step.entry and step.entry < entry) or (
        step.given_up_at is not None and step.given_up_at < entry
    )
    if was_over:
        return False

    gave_back_its_signal = (
        isinstance(child.kind, SignalWaitKind) and child.status.is_terminal and child.kind.taken is None
    )
    is_stopping = child.stop_reason is not None and not child.status.is_terminal
    return child.failing or is_stopping or _saw_cancel(child) or gave_back_its_signal


def _was_ended_by_cancellation(owner: Stage, step: Step, entry: int) -> bool:
    """Return whether the code stopped awaiting this step because of a cancel entry that comes before `entry`."""
    workflow = owner.workflow
    assert workflow is not None
    is_spared = step.kind == STEP_KIND_SLEEP or step.number in workflow.spared
    return step.asked_at < workflow.cancel_entry < entry and not is_spared


def _is_timeout(owner: Stage, step: Step, entry: int) -> bool:
    """Return whether this step is the timer of a timeout that failed the workflow, and so must start again."""
    is_the_timer = step.kind == STEP_KIND_SLEEP and step.entry == entry and owner.error is not None
    return is_the_timer and Error.FromString(owner.error or b"").code == ErrorCode.TIMEOUT


def apply(plan: Plan, ctx: DecisionContext) -> None:
    """Carry out a plan. The caller has already reset `plan.resets`, and rebuilds the run afterwards."""
    run = plan.run
    signal_entries = {
        stage: _first_removed_signal(run, stage, entry) for stage, entry in plan.rewinds.items()
    }
    for stage, entry in plan.rewinds.items():
        if stage.first_chunk and stage.workflow is not None:
            emitted_chunks.withdraw_from(run, stage, stage.workflow, entry, ctx)
    errors = {stage: stage.error for stage in plan.standing_failures}
    resetting.remove(
        run, [each for each in plan.removals if not each.removed], ctx, frozenset(plan.preserved)
    )
    # A step that replaces one of these fails with the same error, without running.
    for stage, error in errors.items():
        if stage.removed:
            stage.error = error
    for stage in plan.reopened:
        if stage.step is not None:
            stage.step.await_entry()
            stage.step.given_up_at, stage.step.arrival = None, 0.0
            ctx.touch(run, stage)
    for stage in plan.restarted_children:
        _restore_first_input(run, stage, ctx)

    for stage, entry in plan.rewinds.items():
        # A workflow that is downstream of a reset stage has been reset too, and has no history left to rewind.
        if stage.workflow is not None:
            _hold_outcomes_after(run, stage, min(signal_entries[stage], _last_in_order(run, stage, entry)))
            _renumber(run, stage, stage.workflow, entry, stage in plan.still_cancelled)
            compensations.rebuild_unstopped(run, stage, stage.workflow)
            transitions.supersede(run, stage, AttemptOutcome.RESET, ctx)
            stage.error = stage.ended_at = stage.deadline = None
            stage.output_size = WorkflowKind.of(stage).loss_count = 0
            stage.resets += 1
            if stage.workflow.cancel_state is CancelState.NONE:
                stage.stop_reason = stage.stop_error = None
            transitions.move(run, stage, StageStatus.READY, ctx)

    for stage in plan.rewinds:
        for child, step in run.steps_of(stage) if stage.workflow is not None else ():
            ctx.touch(run, child)
            if not child.removed and step.given_up_at is None and step.entry_state is not EntryState.OMITTED:
                taken_signals.take_again(run, child, ctx)


def _first_removed_signal(run: Run, owner: Stage, first_forgotten: int) -> float:
    """Return the first entry that delivers a signal to a wait that will be removed, or infinity if none does."""
    entries = (
        step.entry
        for child, step in run.steps_of(owner)
        if step.asked_at >= first_forgotten and step.entry and isinstance(child.kind, SignalWaitKind)
    )
    return min(entries, default=inf)


def _last_in_order(run: Run, owner: Stage, first_forgotten: int) -> float:
    """Return the entry before the first later outcome that arrived after a signal which is unread, or infinity.

    The code may have cancelled its wait for that signal on an entry that it is about to forget.
    """
    entries = (
        step.entry - 1
        for child, step in run.steps_of(owner)
        if not child.removed and step.entry > first_forgotten and run.unread.has_before(step.arrival)
    )
    return min(entries, default=inf)


def _hold_outcomes_after(run: Run, owner: Stage, signal_entry: float) -> None:
    """Take the outcomes after `signal_entry` out of the history, until the code has asked for that signal again.

    Otherwise those outcomes would overtake the signal. See `workflows/history.py`.
    """
    later = [
        (child, step)
        for child, step in run.steps_of(owner)
        if not child.removed and step.entry > signal_entry
    ]
    later.sort(key=lambda each: each[1].entry, reverse=True)
    for rank, (child, step) in enumerate(later, 1):
        step.await_entry()
        # Give the outcomes that came between the same two signals distinct arrivals in their old order, so that a race
        # between steps has the same winner as before.
        if taken_by(child) is None:
            step.arrival = int(step.arrival) + 0.5 / (rank + 1)


def _restore_first_input(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Give a child workflow that has continued as new the input that its parent first gave it."""
    kind = WorkflowKind.of(stage)
    if stage.step is not None and kind.continuations:
        stage.restarted_from = [*stage.restarted_from, kind.continuations]
        kind.continuations, stage.input_size = 0, stage.step.input_size
        if stage.step.input_replaced:
            stage_key = (run.id, stage.position)
            ctx.copy(
                (*stage_key, Payload.FIRST_INPUT.value), (*stage_key, Payload.INPUT.value), stage.input_size
            )


def _renumber(run: Run, owner: Stage, workflow: Workflow, first_unseen: int, keeps_cancel: bool) -> None:
    """Rewind the history to before `first_unseen`, and renumber the later outcomes that remain, in the same order.

    With `keeps_cancel`, the entry `first_unseen` is the cancel entry, and stays in the history.
    """
    first_forgotten = first_unseen + keeps_cancel
    kept = [step for child, step in run.steps_of(owner) if not child.removed]
    stays_cancelled = 0 < workflow.cancel_entry < first_forgotten

    for step in kept:
        if (step.given_up_at or 0) >= first_forgotten:
            step.given_up_at = None
        # Code that has cancelled a handler's step still waits to be told that the handler has stopped.
        is_awaited = step.given_up_at is None or step.kind == STEP_KIND_HANDLER
        was_cut_off = stays_cancelled and step.asked_at < workflow.cancel_entry
        if step.entry_state is EntryState.OMITTED and is_awaited and not was_cut_off:
            step.await_entry()

    workflow.entry_count = max(first_forgotten - 1, 1)
    for step in sorted((step for step in kept if step.entry >= first_forgotten), key=lambda each: each.entry):
        workflow.entry_count += 1
        step.set_entry(workflow.entry_count)

    if not stays_cancelled:
        workflow.cancel_state, workflow.cancel_entry, workflow.spared = CancelState.NONE, 0, []
    workflow.patches = {name: entry for name, entry in workflow.patches.items() if entry < first_unseen}
    if workflow.published_at >= first_unseen:
        workflow.published, workflow.published_at = {}, first_unseen - 1
    workflow.consumed = min(workflow.consumed, first_unseen - 1)
    workflow.history_version += 1
    workflow.failed_at = workflow.last_turn = workflow.stalls = 0
    workflow.lost_turn = None
    workflow.restart, workflow.uncompensated, workflow.background_error = None, False, ""
