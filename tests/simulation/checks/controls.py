"""A pause, a cancel and a delete each do what they say, and happen only when somebody asks."""

from math import inf

from perdure_server.engine.commands.control_commands import Cancel, Delete, Pause, Rerun, Resume
from tests.simulation.timeline import require


def check(commit, applied, kept_from, tally):
    """`kept_from` is the time before which retention may delete the runs that have ended."""
    for run_id, run in commit.runs.items():
        if (former := commit.former_runs[run_id]) is not None:
            _check_pause(former, run, applied[run_id])
            _check_cancel(run, applied[run_id])
            tally["resumes"] += former.paused and any(isinstance(each, Resume) for each in applied[run_id])

    for (run_id, position), stage in commit.stages.items():
        has_begun, is_paused = commit.has_leased((run_id, position)), commit.runs[run_id].paused
        require(not (has_begun and is_paused), "an attempt began in a paused run:", run_id, stage.name)

    asked = {run_id for run_id, commands in applied.items() if any(isinstance(c, Delete) for c in commands)}
    expired = {run.id for run in commit.deleted_runs.values() if (run.ended_at or inf) < kept_from} - asked
    is_right = asked | expired == commit.deleted_runs.keys()
    require(is_right, "the deleted runs are not those asked for:", sorted(asked))
    tally["runs deleted by retention"] += len(expired)
    for run_id, run in commit.deleted_runs.items():
        require(run.status.is_terminal, "an open run was deleted:", run_id)
        tally["runs deleted"] += 1


def _check_pause(former, run, commands):
    is_paused = former.paused
    for command in commands:
        if isinstance(command, Pause | Resume):
            is_paused = isinstance(command, Pause)

    # A cancel lifts a pause, and a schedule can cancel its run with no command.
    may_be_cancelled = run.status in ("CANCELLING", "CANCELLED") or any(
        isinstance(each, Cancel) for each in commands
    )
    is_right = run.paused == is_paused or (may_be_cancelled and not run.paused)
    require(is_right, "a run's pause is not as it was asked for:", run.id, run.paused)


def _check_cancel(run, commands):
    kinds = {type(each) for each in commands}
    if Cancel in kinds and Rerun not in kinds:
        is_stored = run.status in ("CANCELLING", "CANCELLED")
        require(is_stored, "an accepted cancel is not stored:", run.id, run.status)
