"""The `perdure` command."""

import sys

import typer

from perdure import PerdureError
from perdure_server.cli import runs, serve, work
from perdure_server.cli.output import plain

cli = typer.Typer(
    help="Perdure: work that finishes, through crashes, deploys and long waits.",
    no_args_is_help=True,
    add_completion=False,
    # A traceback with local variables could show a secret.
    pretty_exceptions_enable=False,
)

for command in (serve.server, work.worker, runs.runs, runs.show, runs.logs, runs.cancel):
    cli.command()(command)


def main() -> None:
    try:
        cli(prog_name="perdure")
    except PerdureError as error:
        sys.exit(f"perdure: {plain(str(error))}")
