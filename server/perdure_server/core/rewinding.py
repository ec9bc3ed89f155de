"""Works out what a rerun means for workflows: which go back to an entry, and which stages run again."""

from dataclasses import dataclass, field

from perdure._enums import ErrorCode, StageStatus
from perdure._errors import Conflict
from perdure.v1.run_pb2 import Error
from perdure.v1.workflow_pb2 import STEP_KIND_SLEEP, STEP_KIND_START
from perdure_server.core.model import NO_ENTRY, Run, Stage, Step


@dataclass
class Plan:
    """Making one changes nothing, so a rerun that is refused leaves no trace."""

    run: Run
    force: bool
    resets: list[Stage] = field(default_factory=list)
    # Each workflow forgets this entry and those after it, and so the steps that it asked for on seeing them.
    rewinds: dict[Stage, int] = field(default_factory=dict)
    removals: list[Stage] = field(default_factory=list)
    # Steps whose outcome is no longer known.
    reopened: set[Stage] = field(default_factory=set)

    def retry(self, stage: Stage) -> None:
        """Run again what failed or was cancelled. A workflow goes on from where it failed."""
        workflow = stage.workflow
        if workflow is not None and stage.status is StageStatus.FAILED:
            self._rewind(stage, workflow.failed_at or workflow.consumed + 1)
        elif workflow is not None and stage.children and not stage.in_workflow and not self.force:
            raise Conflict(
                f"workflow {stage.name!r} was cancelled, and may have compensated; "
                "name its stage, or use force, to start it afresh"
            )
        else:
            self.resets.append(stage)

    def name(self, stage: Stage) -> None:
        """Run a stage afresh, and take back its outcome from every workflow above that has seen it."""
        if stage.step is not None and stage.step.kind == STEP_KIND_START:
            raise Conflict(f"step {stage.name!r} started a separate run; rerun that one")
        self.resets.append(stage)

        below, owner = stage, self.run.parent_of(stage)
        while owner is not None and below.in_workflow:
            if below.step is not None and owner.workflow is not None:
                self.reopened.add(below)
                if below.step.entry or owner.status.is_terminal:
                    ended_at = (
                        owner.workflow.cancel_entry or owner.workflow.failed_at or owner.workflow.consumed + 1
                    )
                    self._rewind(owner, below.step.entry or ended_at)
            below, owner = owner, self.run.parent_of(owner)

    def _rewind(self, owner: Stage, entry: int) -> None:
        self.rewinds[owner] = entry
        steps = [(child, child.step) for child in self.run.at(owner.children) if child.step is not None]

        later = [child for child, step in steps if step.asked_at >= entry]
        if later and not self.force:
            raise Conflict(
                f"workflow {owner.name!r} went on to start step {later[0].name!r}, perhaps to compensate; "
                "use force to rerun it from there all the same, or name its own stage to start it afresh"
            )
        self.removals += later

        for child, step in steps:
            if (
                step.asked_at < entry
                and child not in self.reopened
                and (_is_void(child, step, entry) or _is_timeout(owner, step, entry))
            ):
                self._redo(child, step)

    def _redo(self, child: Stage, step: Step) -> None:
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


def _is_void(child: Stage, step: Step, entry: int) -> bool:
    """Whether a step that the code is still awaiting at `entry` has been left without a result."""
    was_over = bool(step.entry and step.entry < entry) or (
        step.given_up_at is not None and step.given_up_at < entry
    )
    if was_over:
        return False

    was_asked_to_stop = child.workflow is not None and child.workflow.cancel_entry is not None
    gave_back_its_signal = (
        child.signal is not None and child.status.is_terminal and child.signal_number is None
    )
    return child.failing or was_asked_to_stop or gave_back_its_signal


def _is_timeout(owner: Stage, step: Step, entry: int) -> bool:
    """Whether this is the timer of a timeout that failed the workflow. It is to count anew."""
    is_the_timer = step.kind == STEP_KIND_SLEEP and step.entry == entry and owner.error is not None
    return is_the_timer and Error.FromString(owner.error or b"").code == ErrorCode.TIMEOUT


def renumber(plan: Plan, owner: Stage, first_forgotten: int) -> None:
    """Close the gaps in the history. Outcomes that still stand keep their order, as yet unseen."""
    workflow = owner.workflow
    assert workflow is not None
    kept = [
        child.step for child in plan.run.at(owner.children) if child.step is not None and not child.removed
    ]

    for step in kept:
        if (step.given_up_at or 0) >= first_forgotten:
            step.given_up_at = None
        if (
            step.entry == NO_ENTRY
            and step.given_up_at is None
            and not 0 < (workflow.cancel_entry or 0) < first_forgotten
        ):
            step.entry = None

    workflow.entry_count = max(first_forgotten - 1, 1)
    for step in sorted(
        (step for step in kept if (step.entry or 0) >= first_forgotten), key=lambda each: each.entry or 0
    ):
        step.entry = workflow.entry_count = workflow.entry_count + 1

    if not 0 < (workflow.cancel_entry or 0) < first_forgotten:
        workflow.cancel_entry = None
    workflow.patches = {name: entry for name, entry in workflow.patches.items() if entry < first_forgotten}
    workflow.consumed = min(workflow.consumed, first_forgotten - 1)
    workflow.epoch += 1
    workflow.failed_at = workflow.last_turn = workflow.stalls = 0
