"""The `perdure` command."""

import sys
from collections.abc import Callable

import typer

from perdure import PerdureError
from perdure_server.cli import control, databases, histories, keys, policies, runs, schedules, serve, work
from perdure_server.cli.output import plain

cli = typer.Typer(
    help="Perdure: work that finishes, through crashes, deploys and long waits.",
    no_args_is_help=True,
    add_completion=False,
    # A traceback with local variables could show a secret.
    pretty_exceptions_enable=False,
)

_PANELS: dict[str, list[Callable[..., None]]] = {
    "Serve": [serve.server, work.worker, histories.replay],
    "Look": [runs.runs, runs.show, runs.watch, runs.logs, runs.workers, histories.history],
    "Start and answer": [control.start, control.signal, control.approve, control.reject],
    "Control": [
        control.cancel,
        control.pause,
        control.resume,
        control.rerun,
        control.skip,
        control.append,
        control.delete,
    ],
}

for panel, commands in _PANELS.items():
    for command in commands:
        cli.command(rich_help_panel=panel)(command)
cli.add_typer(schedules.commands, name="schedule", rich_help_panel="Start and answer")
cli.add_typer(policies.commands, name="policy", rich_help_panel="Administer")
cli.add_typer(keys.commands, name="key", rich_help_panel="Administer")
cli.add_typer(databases.commands, name="db", rich_help_panel="Administer")


def main() -> None:
    try:
        cli(prog_name="perdure")
    except PerdureError as error:
        sys.exit(f"perdure: {plain(str(error))}")
