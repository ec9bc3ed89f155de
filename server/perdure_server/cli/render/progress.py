"""Shows a run's progress until it ends. A terminal gets a tree that is redrawn, and a pipe gets a line per change."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from perdure import Run, RunStatus
from perdure.v1.outline_service_pb2 import StageOutline
from perdure_server.cli.errors import ExitCode
from perdure_server.cli.outline_reader import Outline, OutlineReader, status_of
from perdure_server.cli.render import run_report
from perdure_server.cli.render.next_steps import Commands
from perdure_server.cli.render.output import coloured, escaped, print_lines, table
from perdure_server.cli.render.stage_tree import detail, stage_tree

# In a pipe, every stage's changes are printed only if the run has at most this many stages.
_STAGES_IN_A_PIPE = 200
_SECONDS_BETWEEN_COUNTS = 5
# Screen lines that are reserved for the headline, the counts, the tree's heading, its "… more" row and the advice.
_LINES_AROUND_STAGES = 11
_MIN_STAGES = 3
_SUGGESTIONS_SHOWN = 2


def watch_until_ended(
    run: Run[Any], commands: Commands, *, every_stage: bool = False, err: bool = False
) -> RunStatus:
    console = Console(stderr=err, highlight=False)
    if console.file.isatty() and console.is_interactive and not every_stage:
        outline = _redraw(run, commands, console)
        ending = [*run_report.failure(outline.run), *run_report.advice(outline, commands)]
    else:
        outline = _print_changes(OutlineReader(run, None if every_stage else _STAGES_IN_A_PIPE), err)
        ending = [Text.assemble(f"Run {run.id} ", coloured(outline.run.status))]

    print_lines(ending, err=err)
    return outline.run.status


@contextmanager
def hint_on_interrupt(commands: Commands) -> Iterator[None]:
    """On Ctrl-C, tell the user that the run continues and how to watch it again, and exit."""
    try:
        yield
    except KeyboardInterrupt:
        typer.echo(escaped(f"The run goes on. To watch it again: {commands.on_run('watch')}"), err=True)
        raise typer.Exit(ExitCode.INTERRUPTED) from None


def _redraw(run: Run[Any], commands: Commands, console: Console) -> Outline:
    reader = OutlineReader(run, _room_for_stages(console))
    with Live(console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False) as live:
        # Rich hides the cursor, which would stay hidden if the process were killed or suspended with Ctrl-Z.
        console.show_cursor(True)
        for outline in reader.follow():
            live.update(Group(*_frame(outline, commands, console)), refresh=True)
            reader.max_stages = _room_for_stages(console)
    return outline


def _room_for_stages(console: Console) -> int:
    return max(console.height - _LINES_AROUND_STAGES, _MIN_STAGES)


def _frame(outline: Outline, commands: Commands, console: Console) -> list[Text]:
    """Return the lines of one redraw. They fit the screen, because a line that scrolls off can't be redrawn."""
    run = outline.run
    top = [*run_report.headline(run), Text(escaped(f"{run.name}  {run.id}  {run_report.progress(outline)}"))]
    if outline.outage:
        top.insert(0, Text(escaped(f"Out of date, and trying again: {outline.outage}"), "yellow"))
    bottom = (
        []
        if run.is_terminal
        else run_report.advice(outline, commands, most=_SUGGESTIONS_SHOWN, width=console.width)
    )

    tree = stage_tree(outline)
    room = max(console.height - len(top) - len(bottom) - 2, 1)
    if len(tree) > room:
        tree[room - 1 :] = [Text("…", "dim")]

    lines = [*top, Text(), *tree, *bottom][: max(console.height - 1, 1)]
    for line in lines:
        line.rstrip()
        line.truncate(console.width, overflow="ellipsis")
    return lines


def _print_changes(reader: OutlineReader, err: bool) -> Outline:
    changes = _ChangeLog()
    for outline in reader.follow():
        now = time.strftime("%H:%M:%S")
        print_lines((Text.assemble((now, "dim"), "  ", line) for line in changes.lines(outline)), err=err)
    return outline


class _ChangeLog:
    """Turns successive outlines into lines that say what has changed.

    For a large run, the lines cover only the stages that need attention, and periodic counts of all stages.
    """

    def __init__(self) -> None:
        self._stages: dict[str, tuple[object, ...]] = {}
        self._status = RunStatus.RUNNING
        self._is_in_outage = False
        self._counts = ""
        self._counts_due_at = 0.0

    def lines(self, outline: Outline) -> Iterator[Text]:
        if outline.outage and not self._is_in_outage:
            yield Text(escaped(f"Trying again: {outline.outage}"))
        if outline.run.status is not self._status and not outline.run.is_terminal:
            yield Text.assemble("The run is ", coloured(outline.run.status))
        self._status, self._is_in_outage = outline.run.status, bool(outline.outage)

        reported = [stage for stage in outline.stages if outline.is_whole or stage.needs_attention]
        changed = [stage for stage in reported if self._stages.get(stage.name) != _state(stage)]
        self._stages.update((stage.name, _state(stage)) for stage in changed)
        yield from table(None, ([stage.name, coloured(status_of(stage)), detail(stage)] for stage in changed))

        if not outline.is_whole:
            yield from self._count(outline)

    def _count(self, outline: Outline) -> Iterator[Text]:
        counts = run_report.progress(outline)
        if counts != self._counts and (outline.run.is_terminal or time.monotonic() >= self._counts_due_at):
            self._counts, self._counts_due_at = counts, time.monotonic() + _SECONDS_BETWEEN_COUNTS
            yield Text(counts)


def _state(stage: StageOutline) -> tuple[object, ...]:
    return (stage.status, stage.attempt_count, stage.unserved)
