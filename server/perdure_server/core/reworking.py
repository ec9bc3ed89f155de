"""Takes a run's graph backwards, for a rerun, a skip, or a workflow that starts again.

Everywhere else failure and settling only spread, so this ends by working both out again from the statuses.
"""

from collections.abc import Iterable

from perdure._enums import AttemptOutcome, RunStatus, StageStatus
from perdure_server.core import graph, stages, waits
from perdure_server.core.model import Run, Stage
from perdure_server.core.moment import Moment


def restart(run: Run, workflow: Stage, moment: Moment) -> None:
    """Take away an open workflow's steps and history, and give back the signals that they took."""
    _, *below = run.subtree(workflow)
    still_open = sum(not stage.status.is_terminal for stage in below)
    remove(run, run.at(workflow.children), moment)
    workflow.workflow = None

    # Usually no edge leads out of it, and then the rest of the run need not be looked at.
    neighbours = (other for stage in below for other in run.at([*stage.dependents, *stage.waits_for]))
    if all(other.removed for other in neighbours):
        run.unindex_children(workflow, below)
        run.stage_count -= len(below)
        run.open_count -= still_open
        run.generation += 1
    else:
        rework(run, moment)


def remove(run: Run, roots: Iterable[Stage], moment: Moment) -> None:
    for member in [member for root in roots for member in run.subtree(root)]:
        _clear(run, member, moment)
        member.removed = True


def reset(run: Run, to_reset: Iterable[Stage], moment: Moment) -> None:
    """Make stages PENDING again, and remove what they appended. The caller then reworks the run."""
    for stage in sorted(to_reset, key=lambda stage: stage.position):
        if not stage.removed:
            remove(run, run.at(stage.children), moment)
            _clear(run, stage, moment)


def rework(run: Run, moment: Moment) -> None:
    """Reopen the run, and derive its graph anew. Only the stages that come out different are written."""
    _bypass_removed(run, moment)
    run.reindex()
    run.generation += 1
    if run.status.is_terminal:
        run.status, run.ended_at = RunStatus.PAUSED if run.paused else RunStatus.RUNNING, None
        run.failed_handler = run.failed_code = None
    moment.touch(run)

    all_stages = list(run.stages.values())
    failed = [stage for stage in all_stages if stage.status is StageStatus.FAILED and not stage.in_workflow]
    run.failed_position = min(failed, key=lambda stage: stage.ended_at or 0).position if failed else None
    run.stage_count = len(all_stages)
    run.open_count = sum(not stage.status.is_terminal for stage in all_stages)

    unchanged = {stage: _standing(stage) for stage in all_stages if stage not in moment.changes.stages}
    for stage in all_stages:
        stage.settled = stage.failing = stage.follows_failure = False
    graph.advance(run, all_stages, moment)

    for stage, before in unchanged.items():
        if _standing(stage) == before:
            moment.changes.stages.pop(stage, None)
        else:
            moment.touch(run, stage)
    graph.deliver_unread_signals(run, moment)


def _standing(stage: Stage) -> tuple[object, ...]:
    return (
        stage.status,
        stage.settled,
        stage.failing,
        stage.follows_failure,
        stage.step and stage.step.entry,
        stage.workflow and stage.workflow.entry_count,
    )


def _clear(run: Run, stage: Stage, moment: Moment) -> None:
    stages.supersede(run, stage, AttemptOutcome.RESET, moment)
    waits.give_back_signal(run, stage, moment)

    stage.deadline = stage.began_at = stage.ended_at = stage.poll_started_at = stage.waiting_since = None
    stage.error = stage.approval_message = stage.decision = stage.workflow = None
    stage.retry_count = stage.retries_in_a_row = stage.loss_count = stage.poll_count = 0
    stage.output_size = stage.progress_size = 0
    stages.move(run, stage, StageStatus.PENDING, moment)


def _bypass_removed(run: Run, moment: Moment) -> None:
    """What waited for a removed stage now waits for the stage that may append it again."""
    survivor: dict[int, int] = {}
    for stage in run.stages.values():
        if stage.removed and stage.parent is not None:
            survivor[stage.position] = survivor.get(stage.parent, stage.parent)

    for stage in run.stages.values():
        if not stage.removed and not survivor.keys().isdisjoint(stage.waits_for):
            stage.waits_for = list(
                dict.fromkeys(survivor.get(position, position) for position in stage.waits_for)
            )
            moment.touch(run, stage)
