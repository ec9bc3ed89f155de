"""Registers the commands, which are in `commands/`, and groups them for `perdure --help`."""

from collections.abc import Callable
from typing import Annotated

import typer

from perdure_server.cli.commands import (
    blobs,
    control,
    databases,
    dev,
    entities,
    histories,
    keys,
    logs,
    policies,
    runs,
    schedules,
    server,
    signed_urls,
    start,
    streams,
    waits,
    webhooks,
    worker,
)
from perdure_server.cli.errors import ErrorReportingGroup
from perdure_server.cli.help_examples import add_examples

cli = typer.Typer(
    cls=ErrorReportingGroup,
    help="Perdure: work that finishes, through crashes, deploys and long waits.",
    no_args_is_help=True,
    context_settings={"help_option_names": ["--help", "-h"]},
    # Typer's own tracebacks can show local variables, which may hold a secret.
    pretty_exceptions_enable=False,
)

_PANELS: dict[str, list[Callable[..., None]]] = {
    "Serve": [dev.dev, server.server, worker.worker, histories.replay],
    "Look": [
        runs.runs,
        runs.show,
        runs.watch,
        streams.stream,
        logs.logs,
        runs.workers,
        histories.versions,
        histories.history,
    ],
    "Start and answer": [
        start.start,
        start.schema,
        waits.signal,
        waits.call,
        waits.approve,
        waits.reject,
        signed_urls.url,
    ],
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
cli.add_typer(entities.commands, name="entity", rich_help_panel="Start and answer")
cli.add_typer(schedules.commands, name="schedule", rich_help_panel="Start and answer")
cli.add_typer(blobs.commands, name="blob", rich_help_panel="Start and answer")
cli.add_typer(policies.commands, name="policy", rich_help_panel="Administer")
cli.add_typer(webhooks.commands, name="webhook", rich_help_panel="Administer")
cli.add_typer(keys.commands, name="key", rich_help_panel="Administer")
cli.add_typer(databases.commands, name="db", rich_help_panel="Administer")
add_examples(cli)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        # Imported here, so that the other commands start without `importlib.metadata`.
        from importlib.metadata import version

        typer.echo(f"perdure {version('perdure')}")
        raise typer.Exit


@cli.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass
