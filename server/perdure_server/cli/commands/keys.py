"""The `perdure key` commands, which manage API keys."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from perdure import Client
from perdure._shared.endpoints import DEFAULT_ADDRESS
from perdure_server.cli.options import DEFAULT_TIMEOUT, Address, AsJson, Timeout
from perdure_server.cli.render.output import escaped, local_time, print_json, print_lines, table

commands = typer.Typer(help="Make, list and revoke API keys.", no_args_is_help=True)

Direct = Annotated[
    str | None,
    typer.Option(
        "--db",
        metavar="URL",
        help="Use the database directly. This needs no key, and works for any application.",
    ),
]


@commands.command()
def create(
    role: Annotated[str, typer.Option(help="viewer, worker, operator or admin.")] = "admin",
    name: Annotated[str, typer.Option(help="What the key is for.")] = "",
    app: Annotated[
        str | None, typer.Option(help="The key's application. By default the caller's, or 'default'.")
    ] = None,
    db: Direct = None,
    as_json: AsJson = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Create a key and print it. It can't be shown again. Once any key exists, every call needs a key."""
    with _keys(db, address, timeout) as keys:
        made = keys.create(role, name=name, app=app)

    if as_json:
        print_json(made)
    else:
        typer.echo(
            escaped(f"Made {made.role.lower()} key {made.id} for {made.app!r}. It is shown only now."),
            err=True,
        )
        typer.echo(made.key)


@commands.command("list")
def list_all(
    db: Direct = None,
    as_json: AsJson = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """List the keys, including revoked ones."""
    with _keys(db, address, timeout) as keys:
        found = keys.list()

    rows = (
        [
            key.id,
            key.app,
            key.role.lower(),
            local_time(key.created_at),
            "yes" if key.revoked_at else "no",
            key.name,
        ]
        for key in found
    )
    if as_json:
        print_json(found)
    elif found:
        print_lines(table(["ID", "APPLICATION", "ROLE", "MADE", "REVOKED", "NAME"], rows))
    else:
        typer.echo("No keys.", err=True)


@commands.command()
def revoke(
    id: Annotated[str, typer.Argument(help="The key's id, from `perdure key list`.")],
    db: Direct = None,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Revoke a key permanently."""
    with _keys(db, address, timeout) as keys:
        keys.revoke(id)
    typer.echo(escaped(f"Revoked {id}."))


@contextmanager
def _keys(db: str | None, address: str, timeout: float) -> Iterator[Any]:
    """Yield `client.keys`, or with --db an object that has the same methods and uses the database directly."""
    if db is None:
        with Client(address, timeout=timeout) as client:
            yield client.keys
    else:
        # Imported here, so that the other commands start without the database libraries.
        from perdure_server.cli.commands.database_keys import DatabaseKeys

        yield DatabaseKeys(db)
