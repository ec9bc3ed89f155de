"""The commands that end a stage's wait: `signal`, `call`, `approve` and `reject`."""

import getpass
import shlex
from typing import Annotated, Any

import typer

from perdure import Run
from perdure._client.request_ids import request_id
from perdure._shared.endpoints import DEFAULT_ADDRESS
from perdure_server.cli.option_values import parse_duration, parse_exact_time, parse_payload
from perdure_server.cli.options import DEFAULT_TIMEOUT, Address, RunName, StageName, Timeout
from perdure_server.cli.render.output import escaped, print_json
from perdure_server.cli.replies import DEFAULT_REPLY_TIMEOUT, ReplyTimeout, awaiting_reply
from perdure_server.cli.run_lookup import run_to_change

By = Annotated[str | None, typer.Option(help="Who decides. By default, your login name.")]
BeganAt = Annotated[
    str | None,
    typer.Option(
        metavar="TIME",
        help="The time that `perdure show` gave. Refuse if the stage has been asked again since.",
    ),
]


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
    value = parse_payload(payload)
    with run_to_change(run_name, address, timeout) as run:
        typer.echo(run.signal(name, value, id=signal_id))


def call(
    run_name: RunName,
    name: Annotated[str, typer.Argument(help="The call's name.")],
    payload: Annotated[str, typer.Argument(help="The call's payload, as JSON.")] = "null",
    call_id: Annotated[
        str | None,
        typer.Option("--id", help="A repeat with this id is not delivered, and gets the same reply."),
    ] = None,
    timeout: ReplyTimeout = DEFAULT_REPLY_TIMEOUT,
    address: Address = DEFAULT_ADDRESS,
    connect_timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Send a call to a run's workflow, and print its reply as JSON."""
    value, seconds = parse_payload(payload), parse_duration(timeout, "--timeout")
    call_id = request_id() if call_id is None else call_id

    with run_to_change(run_name, address, connect_timeout) as run:
        hint = f"The call stays in the inbox. For its reply, repeat it on run {run.id} with --id={shlex.quote(call_id)}"
        with awaiting_reply(hint):
            print_json(run.call(name, value, id=call_id, timeout=seconds))


def approve(
    run_name: RunName,
    stage: StageName,
    by: By = None,
    comment: Annotated[str | None, typer.Option(help="A comment to store with the decision.")] = None,
    began_at: BeganAt = None,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Approve a stage that is waiting for approval."""
    seen = parse_exact_time(began_at, "--began-at")
    with run_to_change(run_name, address, timeout) as run:
        _decide(
            run, "ApproveStage", "approved", stage, by=by or getpass.getuser(), comment=comment, began_at=seen
        )


def reject(
    run_name: RunName,
    stage: StageName,
    reason: Annotated[str, typer.Option(help="The reason, which becomes the stage's error.")],
    by: By = None,
    began_at: BeganAt = None,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Reject a stage that is waiting for approval."""
    seen = parse_exact_time(began_at, "--began-at")
    with run_to_change(run_name, address, timeout) as run:
        _decide(
            run, "RejectStage", "rejected", stage, reason=reason, by=by or getpass.getuser(), began_at=seen
        )


def _decide(run: Run[Any], method: str, verb: str, stage: str, **fields: object) -> None:
    reply = run._drive(run._change(method, stage=stage, **fields))
    repeated = f"{stage!r} had already been {verb}, so nothing more was recorded."
    typer.echo(escaped(repeated if reply.already_decided else f"{verb.capitalize()} {stage!r}."))
