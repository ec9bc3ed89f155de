"""The commands that end a stage's wait: `signal`, `approve` and `reject`."""

import getpass
from typing import Annotated

import typer

from perdure import InvalidRequest
from perdure._shared.endpoints import DEFAULT_ADDRESS
from perdure_server.cli.options import DEFAULT_TIMEOUT, Address, RunName, StageName, Timeout
from perdure_server.cli.pipeline_file import parse_json
from perdure_server.cli.render.output import escaped
from perdure_server.cli.run_lookup import run_to_change

By = Annotated[str | None, typer.Option(help="Who decides. By default, your login name.")]


def signal(
    run_name: RunName,
    name: Annotated[str, typer.Argument(help="The signal's name.")],
    payload: Annotated[str, typer.Argument(help="The signal's payload, as JSON.")] = "null",
    signal_id: Annotated[
        str | None, typer.Option("--id", help="The signal is dropped if the run has had one with this id.")
    ] = None,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Send a signal, and print DELIVERED, BUFFERED or DUPLICATE."""
    try:
        value = parse_json(payload)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(
            f"the payload is not valid JSON ({error}); quote a string as '\"text\"'"
        ) from None

    with run_to_change(run_name, address, timeout) as run:
        typer.echo(run.signal(name, value, id=signal_id))


def approve(
    run_name: RunName,
    stage: StageName,
    by: By = None,
    comment: Annotated[str | None, typer.Option(help="A comment to store with the decision.")] = None,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Approve a stage that is waiting for approval."""
    with run_to_change(run_name, address, timeout) as run:
        run.approve(stage, by=by or getpass.getuser(), comment=comment)
    typer.echo(escaped(f"Approved {stage!r}."))


def reject(
    run_name: RunName,
    stage: StageName,
    reason: Annotated[str, typer.Option(help="The reason, which becomes the stage's error.")],
    by: By = None,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Reject a stage that is waiting for approval."""
    with run_to_change(run_name, address, timeout) as run:
        run.reject(stage, reason=reason, by=by or getpass.getuser())
    typer.echo(escaped(f"Rejected {stage!r}."))
