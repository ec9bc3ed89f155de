"""Refuses an operator's action if what it would act on has changed since the operator viewed the run.

The caller sends the run's version that it saw, `seen`. Heartbeats raise the version too, so a comparison with the
current version would refuse too often. Instead, a stage records the version at which it last ended or was reset,
and a run records the version at which it was last reopened or resumed.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain

from perdure._shared.enums import RunStatus, StageStatus
from perdure._shared.errors import Conflict
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.rerun import reruns


@contextmanager
def recording_restart(run: Run) -> Iterator[None]:
    """Wrap an action, and set `run.restarted_in` if the action reopens or resumes the run."""
    had_ended, was_paused = run.status.is_terminal, run.paused
    yield
    if (had_ended and not run.status.is_terminal) or (was_paused and not run.paused):
        run.restarted_in = run.next_version


def check_run(run: Run, seen: int) -> None:
    """Refuse a cancel, a resume or a delete if the run has ended, been reopened or been resumed since `seen`."""
    _refuse_unknown_version(run, seen)
    if run.status.is_terminal and run.outcomes_changed_in > seen:
        raise _stale(f"run {run.id} has ended as {run.status}")
    _refuse_if_restarted(run, seen)


def check_rerun(run: Run, stage_name: str, seen: int, *, force: bool) -> None:
    """Refuse a rerun as `check_stage` does, and also if any stage that it would affect has ended since `seen`."""
    check_stage(run, stage_name, seen)
    if not stage_name:
        _refuse_if_restarted(run, seen)
    _refuse_new_outcomes(chain(*reruns.preview_rerun(run, stage_name, force=force)), seen)


def check_stage(run: Run, stage_name: str, seen: int) -> None:
    """Refuse a skip or a rerun if, since `seen`, the run was cancelled or the named stage ended or was rerun."""
    _refuse_unknown_version(run, seen)
    if run.status is RunStatus.CANCELLED and run.outcomes_changed_in > seen:
        raise _stale(f"run {run.id} has been cancelled")

    if stage_name:
        named = run.stage_named(stage_name)
        _refuse_new_outcomes([named], seen)
        if not named.status.is_terminal and named.outcome_changed_in > seen:
            raise _stale(f"stage {named.name!r} has been rerun")


def _refuse_new_outcomes(stages: Iterable[Stage], seen: int) -> None:
    # UPSTREAM_FAILED does not count: such a stage never ran, and may get that status only when another branch ends.
    for stage in stages:
        has_outcome = stage.status.is_terminal and stage.status is not StageStatus.UPSTREAM_FAILED
        if has_outcome and stage.outcome_changed_in > seen:
            raise _stale(f"stage {stage.name!r} has ended as {stage.status}")


def _refuse_if_restarted(run: Run, seen: int) -> None:
    if run.restarted_in > seen:
        raise _stale(f"run {run.id}, which is {run.status}, has been reopened or resumed")


def _refuse_unknown_version(run: Run, seen: int) -> None:
    if seen > run.version:
        raise Conflict(
            f"run {run.id} has not reached version {seen}: that is another run's, "
            "or the database has been restored; look at the run again"
        )


def _stale(change: str) -> Conflict:
    return Conflict(f"{change} since you looked, so look at it again")
