"""The `perdure entity` commands, which read, call and delete entities."""

import json
from contextlib import AbstractContextManager, suppress
from typing import Annotated, Any

import typer

from perdure import Client, InvalidRequest, NotFound, Run
from perdure._shared import run_requests, validation
from perdure._shared.endpoints import DEFAULT_ADDRESS
from perdure._shared.errors import Forbidden
from perdure._shared.truncation import quoted
from perdure_server.cli.entity_reader import EntityReader, EntitySummary
from perdure_server.cli.key_queue import read_queue
from perdure_server.cli.option_values import parse_duration, parse_payload
from perdure_server.cli.options import DEFAULT_TIMEOUT, Address, AsJson, Timeout
from perdure_server.cli.render.entity_report import EntityView, report
from perdure_server.cli.render.next_steps import Commands
from perdure_server.cli.render.output import (
    escaped,
    local_time,
    print_json,
    print_lines,
    screen_width,
    table,
)
from perdure_server.cli.replies import DEFAULT_REPLY_TIMEOUT, ReplyTimeout, awaiting_reply
from perdure_server.cli.run_lookup import client_for_changes
from perdure_server.cli.run_statuses import ENDED

commands = typer.Typer(help="Read, call and delete entities.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="The entity's name, which is by default that of its class.")]
Key = Annotated[str, typer.Argument(help="The entity's key.")]
Method = Annotated[str, typer.Argument(help="The method's name.")]
Input = Annotated[str, typer.Argument(help="The method's input, as JSON.")]
CallId = Annotated[
    str | None, typer.Option("--id", help="A repeat with this id is the same call, and takes effect once.")
]


@commands.command("list")
def list_all(
    name: Annotated[str, typer.Argument(help="Only the entities of this name.", show_default=False)] = "",
    prefix: Annotated[str, typer.Option(help="Only the keys that begin with this. It needs NAME.")] = "",
    limit: Annotated[int, typer.Option(min=1, help="The most entities to list.")] = 50,
    as_json: AsJson = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """List the entities that have state, in order of name and key."""
    validation.check_text(name, "NAME")
    validation.check_text(prefix, "--prefix")
    if prefix and not name:
        raise InvalidRequest("--prefix needs the entity's NAME")
    with Client(address, timeout=timeout) as client:
        found = EntityReader(client).first(name, prefix, limit + 1)

    if as_json:
        print_json(found[:limit])
    elif found:
        print_lines(table(["NAME", "KEY", "BYTES", "UPDATED", "EXPIRES"], map(_row, found[:limit])))
    elif name:
        typer.echo("No entities match.", err=True)
    else:
        typer.echo("No entities. One is listed once its first call has completed.", err=True)

    if len(found) > limit:
        typer.echo(f"These are the first {limit}; raise --limit for more.", err=True)


@commands.command()
def show(
    name: Name,
    key: Key,
    limit: Annotated[int, typer.Option(min=1, help="The most ended calls to list.")] = 10,
    as_json: AsJson = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Show an entity's state with secrets masked, its queue and its recent calls."""
    _check(name, key)
    with Client(address, timeout=timeout) as client:
        # A call that ends between these reads is then listed twice, and is not missed.
        queue = read_queue(client, name, key)
        recent = client.runs(name=name, key=key, status=ENDED, limit=limit)
        summary, state_json = EntityReader(client).read(name, key)
    if summary is None and not any(run.method for run in (*queue.runs, *recent)):
        raise NotFound(f"entity {quoted(name)} has no state and no calls for key {quoted(key)}")

    entity = EntityView(
        name=name,
        key=summary.key if summary else key,
        state=json.loads(state_json),
        updated_at=summary.updated_at if summary else None,
        expires_at=summary.expires_at if summary else None,
        queue=queue.runs,
        is_queue_whole=queue.is_whole,
        recent_calls=recent,
    )
    if as_json:
        print_json(entity)
    else:
        print_lines(report(entity, screen_width()))


@commands.command()
def call(
    name: Name,
    key: Key,
    method: Method,
    input: Input = "null",
    call_id: CallId = None,
    timeout: ReplyTimeout = DEFAULT_REPLY_TIMEOUT,
    address: Address = DEFAULT_ADDRESS,
    connect_timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Call a method, and print its result as JSON."""
    _check(name, key)
    value, seconds = parse_payload(input, "input"), parse_duration(timeout, "--timeout")
    with client_for_changes(address, connect_timeout) as client:
        run = client.entity(name, key).send(method, value, id=call_id)
        with _awaiting_result(run, address):
            _warn_if_unserved(client, name, run)
            print_json(run.result(timeout=seconds))


@commands.command()
def send(
    name: Name,
    key: Key,
    method: Method,
    input: Input = "null",
    call_id: CallId = None,
    delay: Annotated[
        str | None, typer.Option(metavar="TIME", help="The call joins the queue only after this long.")
    ] = None,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Store a call without waiting for it, and print the id of its run."""
    _check(name, key)
    value, seconds = parse_payload(input, "input"), parse_duration(delay, "--delay")
    with client_for_changes(address, timeout) as client:
        run = client.entity(name, key).send(method, value, id=call_id, delay=seconds)
        typer.echo(run.id)
        if run.existed:
            typer.echo("A call with this id had been sent before, so no new call was made.", err=True)
        _warn_if_unserved(client, name, run)


@commands.command()
def delete(
    name: Name,
    key: Key,
    timeout: Annotated[
        str,
        typer.Option(
            metavar="TIME", help="How long to wait for the earlier calls. The deletion stays queued."
        ),
    ] = DEFAULT_REPLY_TIMEOUT,
    address: Address = DEFAULT_ADDRESS,
    connect_timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Delete an entity's state, once its earlier calls have ended. This needs no worker."""
    _check(name, key)
    seconds = parse_duration(timeout, "--timeout")
    with client_for_changes(address, connect_timeout) as client:
        # The open calls are read first, since one of them may be about to give the entity its first state.
        if client.current_run(name, key) is None and EntityReader(client).read(name, key)[0] is None:
            raise NotFound(f"entity {quoted(name)} has no state for key {quoted(key)}")

        queue = Commands("", address).on_server("entity show", name, key)
        with awaiting_reply(f"The deletion stays queued. To see what is ahead of it: {queue}"):
            client.entity(name, key).delete(timeout=seconds)
    typer.echo(escaped(f"Deleted the state of {name} {key!r}."))


def _check(name: str, key: str) -> None:
    run_requests.check_entity_name(name)
    validation.check_name(key, "the entity's key")
    if (bare := name.removeprefix(run_requests.entity_handler(""))) != name:
        raise InvalidRequest(f"{quoted(name)} is the name that workers offer; the entity's is {quoted(bare)}")


def _awaiting_result(run: Run[Any], address: str) -> AbstractContextManager[None]:
    return awaiting_reply(f"The call goes on. To watch it: {Commands(run.id, address).on_run('watch')}")


def _warn_if_unserved(client: Client, name: str, run: Run[Any]) -> None:
    """Say so if the call has to wait for a worker. The server stores any call, so this is how a misspelt name shows."""
    with suppress(Forbidden):
        handler = run_requests.entity_handler(name)
        if not run.existed and not any(handler in worker.handlers for worker in client.workers()):
            typer.echo(escaped(f"No worker serves entity {name!r}, so run {run.id} waits for one."), err=True)


def _row(entity: EntitySummary) -> list[str]:
    expires = local_time(entity.expires_at) if entity.expires_at else "-"
    return [entity.name, entity.key, str(entity.state_bytes), local_time(entity.updated_at), expires]
