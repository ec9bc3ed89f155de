"""The steps of an action on many runs: count them, ask, act, and say what came of it."""

import sys

import typer

from perdure_server.cli.bulk.actions import Action
from perdure_server.cli.bulk.report import Report
from perdure_server.cli.bulk.selection import Selection, stored_selection
from perdure_server.cli.bulk.sending import Sender
from perdure_server.cli.errors import ExitCode
from perdure_server.cli.render.output import print_lines, screen_width
from perdure_server.cli.render.run_table import run_table
from perdure_server.cli.run_filters import RunFilters
from perdure_server.cli.run_listing import matching_runs
from perdure_server.cli.run_lookup import client_for_changes, timeout_for_changes
from perdure_server.wording import counted


def act_on_many(
    action: Action,
    filters: RunFilters,
    address: str,
    timeout: float,
    *,
    force: bool,
    yes: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    request = action.selection(filters)
    if not (yes or dry_run or (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())):
        raise typer.BadParameter("there is no terminal to ask on, so give --yes, or --dry-run for the count")

    with (
        client_for_changes(address, timeout) as client,
        stored_selection(matching_runs(client, request), oldest_first=action.keeps_order) as selection,
    ):
        report = Report(action, selection.total, as_json=as_json)
        if dry_run or not selection.total:
            if as_json:
                report.print_result()
            elif selection.total:
                _show(selection, err=False)
                typer.echo(f"Would {action.verb} {counted(selection.total, 'run')}. Nothing was changed.")
            else:
                typer.echo(f"No runs to {action.verb} match.", err=True)
            return

        if yes:
            report.say(f"{counted(selection.total, 'run')} to {action.verb}.")
        else:
            _show(selection, err=True)
            _ask(
                f"{action.verb.capitalize()} {counted(selection.total, 'run')}{' by force' if force else ''}?"
            )

        sender = Sender(action, report, force=force)
        sender.send(selection.runs, address, timeout_for_changes(timeout))

    report.print_result()
    if sender.is_interrupted:
        raise typer.Exit(ExitCode.INTERRUPTED)
    if sender.fatal_error:
        raise sender.fatal_error
    if report.has_failures:
        raise typer.Exit(ExitCode.ERROR)


def _show(selection: Selection, *, err: bool) -> None:
    print_lines(run_table(selection.newest, screen_width()), err=err)
    if more := selection.total - len(selection.newest):
        typer.echo(f"and {more:,} more", err=err)


def _ask(question: str) -> None:
    """Exit unless the user agrees. `typer.confirm` would not tell Ctrl-C from a refusal."""
    try:
        typer.echo(f"{question} [y/N] ", err=True, nl=False)
        answer = sys.stdin.buffer.readline()
    except KeyboardInterrupt:
        typer.echo("\nNothing was changed.", err=True)
        raise typer.Exit(ExitCode.INTERRUPTED) from None

    if answer.strip().lower() not in (b"y", b"yes"):
        typer.echo("Nothing was changed.", err=True)
        raise typer.Exit(ExitCode.ERROR)
