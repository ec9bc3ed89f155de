"""The `perdure webhook` commands, which manage the addresses that turn a provider's requests into runs."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.text import Text

from perdure import Client, DeliveryView, Webhook, WebhookView
from perdure._shared.endpoints import DEFAULT_ADDRESS
from perdure_server.cli.options import DEFAULT_TIMEOUT, Address, AsJson, Timeout
from perdure_server.cli.render.output import (
    coloured,
    escaped,
    local_time,
    print_json,
    print_lines,
    screen_width,
    table,
)
from perdure_server.cli.secret_input import read_secret

commands = typer.Typer(help="Turn a provider's signed requests into runs.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="The webhook's name.")]


@commands.command()
def put(
    name: Name,
    verify: Annotated[
        Literal["standard", "stripe", "github", "slack", "hmac"],
        typer.Option(help="How the provider signs its requests."),
    ],
    start: Annotated[str, typer.Option(metavar="NAME", help="The handler or workflow to start.")],
    secret_env: Annotated[
        str | None, typer.Option(metavar="VARIABLE", help="Read the secret from this environment variable.")
    ] = None,
    secret_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", readable=False, help="Read the secret from this file. By default, standard input."
        ),
    ] = None,
    key: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Where the body has the run's key, as in data.object.id."),
    ] = None,
    signal: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="With --key: send the body to the key's run as this signal."),
    ] = None,
    if_open: Annotated[
        Literal["fail", "use", "queue", "replace"] | None,
        typer.Option(help="If the key has an open run. By default use with --signal, and otherwise queue."),
    ] = None,
    signature_header: Annotated[
        str | None, typer.Option(metavar="HEADER", help="For hmac. By default X-Signature.")
    ] = None,
    id_header: Annotated[
        str | None, typer.Option(metavar="HEADER", help="For hmac. By default X-Delivery-Id.")
    ] = None,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Create or replace a webhook, and print the address to give the provider."""
    webhook = Webhook(
        name,
        verify=verify,
        secret=read_secret(secret_env, secret_file),
        start=start,
        key=key,
        signal=signal,
        if_open=if_open,
        signature_header=signature_header,
        id_header=id_header,
    )
    with Client(address, timeout=timeout) as client:
        view = client.webhooks.put(webhook)
        if not any(start in worker.handlers for worker in client.workers()):
            typer.echo(escaped(f"No worker serves {start!r} now, so its runs would wait for one."), err=True)

    typer.echo(escaped(view.url))
    if view.url.startswith("/"):
        typer.echo("This is only the path, since the server has no --public-url.", err=True)


@commands.command("list")
def list_all(
    as_json: AsJson = False, address: Address = DEFAULT_ADDRESS, timeout: Timeout = DEFAULT_TIMEOUT
) -> None:
    """List the webhooks with their addresses."""
    with Client(address, timeout=timeout) as client:
        webhooks = client.webhooks.list()

    if as_json:
        print_json(webhooks)
    elif webhooks:
        print_lines(table(["NAME", "VERIFY", "STARTS", "ADDRESS"], map(_row, webhooks)))
    else:
        typer.echo("No webhooks.", err=True)


@commands.command()
def deliveries(
    name: Name,
    as_json: AsJson = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """List a webhook's latest deliveries and refusals, newest first."""
    with Client(address, timeout=timeout) as client:
        found = client.webhooks.deliveries(name)

    if as_json:
        print_json(found)
    elif found:
        print_lines(
            table(["TIME", "OUTCOME", "ID", "RUN OR REASON"], map(_delivery_row, found), screen_width())
        )
    else:
        typer.echo("No deliveries.", err=True)


@commands.command()
def delete(name: Name, address: Address = DEFAULT_ADDRESS, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
    """Remove a webhook. The runs that it has started go on."""
    with Client(address, timeout=timeout) as client:
        client.webhooks.delete(name)
    typer.echo(escaped(f"Deleted {name!r}."))


def _row(view: WebhookView) -> list[str]:
    options = {"key": view.key, "signal": view.signal, "if open": view.if_open}
    starts = [view.start, *(f"{option} {value}" for option, value in options.items() if value)]
    return [view.name, view.verify, ", ".join(starts), view.url]


def _delivery_row(delivery: DeliveryView) -> list[str | Text]:
    detail = ": ".join(filter(None, [delivery.run_id, delivery.reason]))
    return [local_time(delivery.time), coloured(delivery.outcome), delivery.id or "-", detail]
