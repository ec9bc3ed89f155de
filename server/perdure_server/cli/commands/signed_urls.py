"""`perdure url`, which prints a signed address."""

from typing import Annotated

import typer

from perdure._shared.endpoints import DEFAULT_ADDRESS
from perdure_server.cli.option_values import parse_duration
from perdure_server.cli.options import DEFAULT_TIMEOUT, Address, RunName, Timeout
from perdure_server.cli.render.output import escaped
from perdure_server.cli.run_lookup import run_to_read


def url(
    run_name: RunName,
    signal: Annotated[str | None, typer.Option(metavar="NAME", help="A POST sends this signal.")] = None,
    stream: Annotated[str | None, typer.Option(metavar="NAME", help="A GET follows this stream.")] = None,
    expires_in: Annotated[
        str | None, typer.Option(metavar="TIME", help="By default 30d for a signal, and 1d for a stream.")
    ] = None,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Print an address that sends a run one signal, or follows one stream, with no API key."""
    if (signal is None) == (stream is None):
        raise typer.BadParameter("give either --signal or --stream")

    seconds = parse_duration(expires_in, "--expires-in")
    with run_to_read(run_name, address, timeout) as run:
        typer.echo(escaped(run.url(signal=signal, stream=stream, expires_in=seconds)))
