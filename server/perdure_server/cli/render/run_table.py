"""Tables of runs: of any runs, and of the calls of one entity."""

import time

from rich.text import Text

from perdure import RunStatus, RunSummary
from perdure_server.cli.render.output import coloured, local_time, table
from perdure_server.wording import compact_duration, run_title, shortened


def run_table(runs: list[RunSummary], width: int | None) -> list[Text]:
    rows: list[list[str | Text]] = [
        [
            run.id,
            run_title(run.name, run.method),
            _status(run),
            _stages(run),
            _start(run, width),
            run.key or run.idempotency_key or "-",
            _detail(run),
        ]
        for run in runs
    ]
    return table(["ID", "NAME", "STATUS", "STAGES", _start_heading(width), "KEY", "DETAIL"], rows, width)


def call_table(calls: list[RunSummary], width: int | None) -> list[Text]:
    rows: list[list[str | Text]] = [
        [run.id, run.method or "-", _status(run), _start(run, width), _detail(run)] for run in calls
    ]
    return table(["ID", "METHOD", "STATUS", _start_heading(width), "DETAIL"], rows, width)


def _status(run: RunSummary) -> Text:
    """A run that waits for its turn has the status RUNNING, but none of its stages has begun."""
    return coloured("QUEUED" if run.is_waiting_for_turn and run.status is RunStatus.RUNNING else run.status)


def _stages(run: RunSummary) -> str:
    """Return how many of the run's stages have ended. For a failed or cancelled run, that would read as success."""
    if run.status in (RunStatus.FAILED, RunStatus.CANCELLED):
        return str(run.stage_count)
    return f"{run.stage_count - run.open_stage_count}/{run.stage_count}"


def _start_heading(width: int | None) -> str:
    return "STARTED" if width is None else "AGE"


def _start(run: RunSummary, width: int | None) -> str:
    """Return the run's age for a terminal, since that is short, and its start time for a pipe."""
    if width is None:
        return local_time(run.created_at)
    return compact_duration(time.time() - run.created_at.timestamp())


def _detail(run: RunSummary) -> str:
    failure = run.error and f"stage {run.failed_stage!r}: {run.error.code}: {shortened(run.error.message)}"
    return run.waiting_on or failure or ""
