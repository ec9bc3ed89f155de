"""Rerun and skip: which stages each one reaches, and when it is refused."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from perdure._enums import AttemptOutcome, RunStatus, StageStatus
from perdure._errors import Conflict
from perdure_server.core import cancelling, graph, rewinding, reworking, stages
from perdure_server.core.model import Run, Stage
from perdure_server.core.moment import Moment, Payload


class Effect(NamedTuple):
    """What a rerun would do. Each list is in order of position."""

    reset: list[Stage]
    removed: list[Stage]
    # Workflows that go on from a point in their history.
    resumed: list[Stage]


def rerun(run: Run, stage_name: str, moment: Moment, *, force: bool) -> None:
    plan = _plan(run, stage_name, force)
    if stage_name:
        # Rerunning a wait by name asks for another signal than the one it had.
        run.stage_named(stage_name).signal_number = None

    reworking.reset(run, _followers(run, plan.resets, after=plan.rewinds), moment)
    _rewind(run, plan, moment)
    reworking.rework(run, moment)


def preview_rerun(run: Run, stage_name: str, *, force: bool) -> Effect:
    """It changes nothing, and refuses what `rerun` would."""
    plan = _plan(run, stage_name, force)
    followers = _followers(run, plan.resets, after=plan.rewinds)

    removed = {stage for stage in followers if run.parent_of(stage) in followers}
    removed.update(member for root in plan.removals for member in run.subtree(root))
    groups = (followers - removed, removed, plan.rewinds.keys() - followers - removed)
    return Effect(*(sorted(group, key=lambda stage: stage.position) for group in groups))


def _plan(run: Run, stage_name: str, force: bool) -> rewinding.Plan:
    run.refuse_while_cancelling()
    named = run.stage_named(stage_name) if stage_name else None
    if named is not None:
        _refuse_if_cut_off(run, named)

    plan = rewinding.Plan(run, force)
    if named is not None:
        plan.name(named)
    for stage in _left_undone(run, failed_too=named is None):
        if stage is not named and stage not in plan.rewinds:
            plan.retry(stage)
    if not plan.resets and not plan.rewinds:
        raise Conflict(f"nothing has failed in run {run.id}; name the stage to rerun")
    return plan


def skip(run: Run, stage_name: str, moment: Moment) -> None:
    run.refuse_while_cancelling()
    stage = run.stage_named(stage_name)
    if stage.status is StageStatus.SKIPPED:
        return
    if stage.in_workflow:
        raise Conflict(f"stage {stage.name!r} is a step of a workflow, whose code needs its result")
    if stage.status is StageStatus.COMPLETED:
        raise Conflict(f"stage {stage.name!r} has already completed")
    if run.status is RunStatus.CANCELLED:
        raise Conflict(f"run {run.id} was cancelled; rerun it before skipping a stage")

    had_ended, run.has_skipped = stage.status.is_terminal, True
    changed = _skip_with_its_appends(run, stage, moment)
    if had_ended:
        reworking.reset(run, _revived_by_skipping(run, stage), moment)
        reworking.rework(run, moment)
    else:
        graph.advance(
            run, [*changed, *(later for each in changed for later in run.at(each.dependents))], moment
        )


def _skip_with_its_appends(run: Run, stage: Stage, moment: Moment) -> list[Stage]:
    """What it spawned, or appended pending approval, is not left to run without it."""
    changed = []
    for member in run.own_subtree(stage):
        if member is stage or not member.status.is_terminal or member.status is StageStatus.CANCELLED:
            run.open_count += member.status.is_terminal
            stages.end(run, member, StageStatus.SKIPPED, moment)
            member.output_size = 0
            moment.keep(run, member, Payload.OUTPUT, "null")
            changed.append(member)
            if member.workflow is not None:
                changed += cancelling.cancel(run, run.at(member.children), moment)
    return changed


def _revived_by_skipping(run: Run, skipped: Stage) -> Iterator[Stage]:
    """The stages that it had doomed, and the clean-up after those, which must come after them again."""
    doomed = [each for each in _followers(run, [skipped]) if each.status is StageStatus.UPSTREAM_FAILED]
    still_failed = (each for each in _left_undone(run, failed_too=True) if each.failing)
    still_doomed = _followers(run, [], after=still_failed)

    revived = _followers(run, [each for each in doomed if each not in still_doomed])
    return (each for each in {*doomed, *revived} if each.status is not StageStatus.SKIPPED)


def _refuse_if_cut_off(run: Run, stage: Stage) -> None:
    # What a cancel ended comes back with any rerun, so in a cancelled run only real failures count.
    only_cancelled = run.status is RunStatus.CANCELLED and stage.status is not StageStatus.UPSTREAM_FAILED
    if stage.follows_failure and not stage.run_if_failed and not only_cancelled:
        raise Conflict(f"stage {stage.name!r} depends on a stage that failed; rerun or skip that one")

    appender = run.parent_of(stage)
    while appender is not None:
        if appender.status is StageStatus.SKIPPED or (
            appender.status is StageStatus.FAILED and not appender.workflow
        ):
            raise Conflict(
                f"stage {stage.name!r} comes from {appender.name!r}, which is {appender.status}; rerun that one"
            )
        appender = run.parent_of(appender)


def _left_undone(run: Run, *, failed_too: bool) -> Iterator[Stage]:
    """What made the run fail, and what a cancelled run needs back if it is ever to end well."""
    unvisited = list(run.at(run.top_level))
    while unvisited:
        stage = unvisited.pop()
        if stage.status is StageStatus.FAILED:
            if failed_too:
                yield stage
        elif stage.status is StageStatus.CANCELLED:
            if run.status is RunStatus.CANCELLED:
                yield stage
        elif stage.workflow is None:
            unvisited += run.at(stage.children)


def _followers(run: Run, roots: Iterable[Stage], after: Iterable[Stage] = ()) -> set[Stage]:
    """The roots, what they appended, and all that waits for any of that or for `after`, however indirectly."""
    found: set[Stage] = set()
    awaited: set[Stage] = set()
    unvisited = list(roots)

    def follow(stage: Stage | None) -> None:
        # An appender is not run again for its append's sake, but what waits for it waits for that too.
        while stage is not None and stage not in awaited:
            awaited.add(stage)
            unvisited.extend(run.at(stage.dependents))
            stage = run.parent_of(stage)

    for stage in after:
        follow(stage)
    while unvisited:
        stage = unvisited.pop()
        if stage not in found:
            found.add(stage)
            unvisited += run.at(stage.children)
            follow(stage)
    return found


def _rewind(run: Run, plan: rewinding.Plan, moment: Moment) -> None:
    reworking.remove(run, plan.removals, moment)
    for stage in plan.reopened:
        if stage.step is not None:
            stage.step.entry = stage.step.given_up_at = None
            moment.touch(run, stage)

    for stage, entry in plan.rewinds.items():
        # One that follows from another reset has lost its history already.
        if stage.workflow is not None:
            rewinding.renumber(plan, stage, entry)
            stages.supersede(run, stage, AttemptOutcome.RESET, moment)
            stage.error = stage.ended_at = stage.deadline = None
            stage.output_size = stage.loss_count = 0
            stages.move(run, stage, StageStatus.READY, moment)
            for child in run.at(stage.children):
                moment.touch(run, child)
