"""Rerun and skip: the two things that take a run's graph backwards.

Everywhere else failure and settling only spread, so these end by working both out again from the statuses.
"""

from collections.abc import Iterable

from perdure._enums import AttemptOutcome, RunStatus, StageStatus
from perdure._errors import Conflict
from perdure_server.core import graph, stages, waits
from perdure_server.core.model import Run, Stage
from perdure_server.core.moment import Moment, Payload


def rerun(run: Run, stage_name: str, moment: Moment) -> None:
    named = run.stage_named(stage_name) if stage_name else None
    roots = _cancelled_with_the_run(run)
    if named is None:
        roots += [stage for stage in run.stages.values() if stage.status is StageStatus.FAILED]
    elif named.follows_failure and not named.run_if_failed:
        raise Conflict(f"stage {named.name!r} depends on a stage that failed; rerun or skip that one")
    else:
        roots.append(named)
    if not roots:
        raise Conflict(f"nothing has failed in run {run.id}; name the stage to rerun")

    if named is not None:
        # Rerunning a wait by name asks for another signal than the one it had.
        named.signal_number = None
    reset(run, _followers(run, roots), moment)
    rework(run, moment)


def skip(run: Run, stage_name: str, moment: Moment) -> None:
    stage = run.stage_named(stage_name)
    if stage.status is StageStatus.SKIPPED:
        return
    if stage.status is StageStatus.COMPLETED:
        raise Conflict(f"stage {stage.name!r} has already completed")
    if run.status is RunStatus.CANCELLED:
        raise Conflict(f"run {run.id} was cancelled; rerun it before skipping a stage")

    had_ended = stage.status.is_terminal
    run.open_count += had_ended
    stages.end(run, stage, StageStatus.SKIPPED, moment)
    stage.output_size = 0
    moment.keep(run, stage, Payload.OUTPUT, "null")

    if had_ended:
        doomed = (each for each in _followers(run, [stage]) if each.status is StageStatus.UPSTREAM_FAILED)
        reset(run, doomed, moment)
        rework(run, moment)
    else:
        graph.advance(run, [stage, *run.at(stage.children), *run.at(stage.dependents)], moment)


def reset(run: Run, to_reset: Iterable[Stage], moment: Moment) -> None:
    """Make stages PENDING again, and remove what they appended. The caller then reworks the run."""
    for stage in sorted(to_reset, key=lambda stage: stage.position):
        if not stage.removed:
            for member in run.subtree(stage):
                _clear(run, member, moment)
                member.removed = member is not stage


def rework(run: Run, moment: Moment) -> None:
    """Reopen the run, and derive its graph anew. Only the stages that come out different are written."""
    _bypass_removed(run, moment)
    run.reindex()
    run.generation += 1
    run.status, run.ended_at = RunStatus.PAUSED if run.paused else RunStatus.RUNNING, None

    all_stages = list(run.stages.values())
    failed = [stage for stage in all_stages if stage.status is StageStatus.FAILED]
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
    _deliver_returned_signals(run, moment)


def _standing(stage: Stage) -> tuple[object, ...]:
    return (stage.status, stage.settled, stage.failing, stage.follows_failure)


def _cancelled_with_the_run(run: Run) -> list[Stage]:
    """Those that a cancelled run needs back if it is ever to end well."""
    if run.status is not RunStatus.CANCELLED:
        return []
    cancelled = (stage for stage in run.stages.values() if stage.status is StageStatus.CANCELLED)
    return [stage for stage in cancelled if stage.ended_at == run.ended_at]


def _followers(run: Run, roots: Iterable[Stage]) -> set[Stage]:
    """The roots, what they appended, and all that waits for any of that, however indirectly."""
    found: set[Stage] = set()
    ancestors: set[Stage] = set()
    unvisited = list(roots)

    while unvisited:
        stage = unvisited.pop()
        if stage in found:
            continue
        found.add(stage)
        unvisited += [*run.at(stage.children), *run.at(stage.dependents)]

        # An appender is not run again for its append's sake, but what waits for it waits for that too.
        ancestor = run.parent_of(stage)
        while ancestor is not None and ancestor not in ancestors:
            ancestors.add(ancestor)
            unvisited += run.at(ancestor.dependents)
            ancestor = run.parent_of(ancestor)
    return found


def _clear(run: Run, stage: Stage, moment: Moment) -> None:
    stages.supersede(run, stage, AttemptOutcome.RESET, moment)
    waits.give_back_signal(run, stage, moment)

    stage.deadline = stage.ended_at = stage.poll_started_at = None
    stage.error = stage.approval_message = stage.decision = None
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


def _deliver_returned_signals(run: Run, moment: Moment) -> None:
    for name in list(run.unread):
        while name in run.unread and (stage := run.first_waiting_for(name)):
            waits.take_signal(run, stage, moment)
            graph.advance(run, [stage], moment)
