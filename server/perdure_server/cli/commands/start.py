"""`perdure start`, and `perdure schema`, which describes the files that `start` reads."""

from pathlib import Path
from typing import Annotated

import typer

from perdure import InvalidRequest, Pipeline
from perdure._shared.endpoints import DEFAULT_ADDRESS
from perdure_server.cli.options import DEFAULT_TIMEOUT, Address, PipelineFile, Timeout
from perdure_server.cli.pipeline_file import check_pipeline, read_pipeline
from perdure_server.cli.render.next_steps import Commands
from perdure_server.cli.render.output import escaped, print_json
from perdure_server.cli.render.progress import hint_on_interrupt, watch_until_ended
from perdure_server.cli.run_lookup import client_for_changes


def start(
    file: PipelineFile,
    idempotency_key: Annotated[str | None, typer.Option(help="Start at most one run with this key.")] = None,
    delay: Annotated[float | None, typer.Option(metavar="SECONDS", help="Delay the run's start.")] = None,
    wait: Annotated[
        bool,
        typer.Option(
            "--wait", help="Show the run's progress, then print its result. Exit with 1 unless it completes."
        ),
    ] = False,
    check: Annotated[bool, typer.Option("--check", help="Only validate the file, with no server.")] = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Start a pipeline from a file, and print the run's id."""
    if check and wait:
        raise typer.BadParameter("--check starts nothing, so there is nothing to --wait for")

    pipeline = read_pipeline(file)
    if check:
        _check(pipeline, file)
        return

    with client_for_changes(address, timeout) as client:
        run = client.start(pipeline, idempotency_key=idempotency_key, delay=delay)
        typer.echo(run.id, err=wait)
        if run.existed:
            typer.echo("A run with this key had been started before, so no new run was started.", err=True)

        if wait:
            with hint_on_interrupt(commands := Commands(run.id, address)):
                watch_until_ended(run, commands, err=True)
                print_json(run.result())


def _check(pipeline: Pipeline, file: Path) -> None:
    try:
        check_pipeline(pipeline)
    except InvalidRequest as error:
        raise InvalidRequest(f"{file}: {error}") from None
    typer.echo(escaped(f"{file} is a valid pipeline."))


def schema() -> None:
    """Print the JSON Schema of pipeline files, for an editor."""
    # Imported here, so that the other commands start without pydantic.
    from perdure_server.cli.pipeline_file.schema import json_schema

    print_json(json_schema())
