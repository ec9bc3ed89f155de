"""`perdure start`, and `perdure schema`, which describes the files that `start` reads."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from perdure import Debounce, InvalidRequest, Pipeline
from perdure._definitions.start_options import StartOptions, start_message
from perdure._shared.endpoints import DEFAULT_ADDRESS
from perdure_server.cli.option_values import parse_duration, parse_payload
from perdure_server.cli.options import DEFAULT_TIMEOUT, Address, PipelineFile, Timeout
from perdure_server.cli.pipeline_file import check_pipeline, read_pipeline
from perdure_server.cli.render.next_steps import Commands
from perdure_server.cli.render.output import escaped, print_json
from perdure_server.cli.render.progress import hint_on_interrupt, watch_until_ended
from perdure_server.cli.run_lookup import client_for_changes


class IfOpen(StrEnum):
    FAIL = "fail"
    USE = "use"
    QUEUE = "queue"
    REPLACE = "replace"


class Keep(StrEnum):
    LAST = "last"
    ALL = "all"


def _keyed(text: str, metavar: str | None = None, **settings: Any) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="One run at a time", **settings)


def start(
    file: PipelineFile,
    idempotency_key: Annotated[
        str | None, typer.Option(help="Names this request, so that a repeat starts nothing.")
    ] = None,
    delay: Annotated[float | None, typer.Option(metavar="SECONDS", help="Delay the run's start.")] = None,
    key: Annotated[str | None, _keyed("Of the runs with this name and key, one is under way.")] = None,
    if_open: Annotated[
        IfOpen | None, _keyed("What to do if the key has an open run. By default fail, or use with --signal.")
    ] = None,
    signal: Annotated[
        str | None, _keyed("Send this signal to the run that is started or used.", "NAME")
    ] = None,
    payload: Annotated[str | None, _keyed("The payload of --signal.", "JSON")] = None,
    debounce: Annotated[
        str | None, _keyed("Begin the run once the key has had no start for this long.", "TIME")
    ] = None,
    debounce_longest: Annotated[str | None, _keyed("Or this long after the first start.", "TIME")] = None,
    debounce_count: Annotated[int | None, _keyed("Or at this many starts.", "N", min=1)] = None,
    debounce_keep: Annotated[
        Keep | None, _keyed("Give the run the last start's input, which is the default, or a list of all.")
    ] = None,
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
    _require("--key", key, {"--if-open": if_open, "--signal": signal, "--debounce": debounce})
    _require("--signal", signal, {"--payload": payload})
    _require(
        "--debounce",
        debounce,
        {
            "--debounce-longest": debounce_longest,
            "--debounce-count": debounce_count,
            "--debounce-keep": debounce_keep,
        },
    )

    options = StartOptions(idempotency_key=idempotency_key, delay=delay, key=key)
    if if_open is not None:
        options["if_open"] = if_open.value
    if signal is not None:
        options["signal"] = (signal, parse_payload("null" if payload is None else payload))
    if (quiet := parse_duration(debounce, "--debounce")) is not None:
        longest = parse_duration(debounce_longest, "--debounce-longest")
        options["debounce"] = Debounce(quiet, longest, debounce_count, (debounce_keep or Keep.LAST).value)

    pipeline = read_pipeline(file)
    if check:
        _check(pipeline, file)
    if key is not None:
        # This refuses options that don't go together, before any time is spent on reaching the server.
        start_message(pipeline, None, options)
    if check:
        typer.echo(escaped(f"{file} is a valid pipeline."))
        return

    with client_for_changes(address, timeout) as client:
        run = client.start(pipeline, **options)
        typer.echo(run.id, err=wait)
        if run.existed:
            typer.echo(f"{_why_existed(options)}, so no new run was started.", err=True)

        if wait:
            with hint_on_interrupt(commands := Commands(run.id, address)):
                watch_until_ended(run, commands, err=True)
                print_json(run.result())


def _require(flag: str, value: object, dependents: dict[str, object]) -> None:
    for dependent, given in dependents.items():
        if value is None and given is not None:
            raise InvalidRequest(f"{dependent} needs {flag}")


def _why_existed(options: StartOptions) -> str:
    if options["key"] is None:
        return "A run with this idempotency key had been started before"
    if options["idempotency_key"] is not None:
        return "This request had been made before, or it joined an open run of its key"
    if "debounce" in options:
        return "This start joined the key's open window"
    return "The key's open run got the signal" if "signal" in options else "The key has an open run"


def _check(pipeline: Pipeline, file: Path) -> None:
    try:
        check_pipeline(pipeline)
    except InvalidRequest as error:
        raise InvalidRequest(f"{file}: {error}") from None


def schema() -> None:
    """Print the JSON Schema of pipeline files, for an editor."""
    # Imported here, so that the other commands start without pydantic.
    from perdure_server.cli.pipeline_file.schema import json_schema

    print_json(json_schema())
