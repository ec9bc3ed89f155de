"""The commands that export workflow histories, and check code against them."""

from typing import Annotated

import typer

from perdure import App, Client, Conflict, HistoryMismatch, NotFound, RunStatus, StageStatus
from perdure._local.replay import replay as replay_history
from perdure._shared.endpoints import DEFAULT_ADDRESS
from perdure_server.cli.commands.worker import Target, load_app
from perdure_server.cli.errors import ExitCode
from perdure_server.cli.options import DEFAULT_TIMEOUT, Address, AsJson, RunName, Timeout
from perdure_server.cli.render.output import escaped, print_json
from perdure_server.cli.run_lookup import run_to_read

_READS = 5


def history(
    run_name: RunName,
    as_json: Annotated[bool, typer.Option("--json", help="It prints JSON with or without this.")] = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Print a run's workflow histories as JSON, with no secret in it."""
    with run_to_read(run_name, address, timeout) as run:
        print_json(run.history())


def replay(
    target: Target,
    as_json: AsJson = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Check an app's workflows against the open runs, changing nothing. Exits with 1 if one would stall."""
    app = load_app(target)
    checked, misfits, others = 0, dict[str, str](), set[str]()

    with Client(address, timeout=timeout) as client:
        for run in client.runs(status=[status for status in RunStatus if not status.is_terminal]):
            try:
                checked += _check(app, client, run.id, others)
            except HistoryMismatch as mismatch:
                checked += 1
                misfits[run.id] = str(mismatch)

    if as_json:
        print_json({"checked": checked, "would_stall": misfits, "unknown_workflows": sorted(others)})
    else:
        _report(checked, misfits, others)
    raise typer.Exit(ExitCode.ERROR if misfits else ExitCode.OK)


def _report(checked: int, misfits: dict[str, str], others: set[str]) -> None:
    for run_id, mismatch in misfits.items():
        typer.echo(escaped(f"{run_id}: {mismatch}"))
    if others:
        typer.echo(escaped(f"Not checked, since the app has no such workflow: {', '.join(sorted(others))}"))
    typer.echo(f"Open runs checked: {checked}. Would stall: {len(misfits)}.")


def _check(app: App, client: Client, run_id: str, others: set[str]) -> bool:
    """Return whether the run has an open workflow of this app. The names of others are added to `others`."""
    try:
        return _replay_open(app, client, run_id, others, unmasked=True)
    except HistoryMismatch:
        # The true history decides, but what is printed comes from the masked one.
        _replay_open(app, client, run_id, others, unmasked=False)
        raise HistoryMismatch("its workflow does not fit its history, in a value that is secret") from None


def _replay_open(app: App, client: Client, run_id: str, others: set[str], *, unmasked: bool) -> bool:
    for reads_left in reversed(range(_READS)):
        try:
            recorded = client.get_run(run_id).history(unmasked=unmasked)
            break
        except NotFound:
            return False
        except Conflict:
            if not reads_left:
                raise

    still_open = [each for each in recorded["workflows"] if not _status(each["status"]).is_terminal]
    others.update(each["handler"] for each in still_open if each["handler"] not in app.handlers)
    ours = [each for each in still_open if each["handler"] in app.handlers]
    replay_history(app, {**recorded, "workflows": ours})
    return bool(ours)


def _status(wire_name: str) -> StageStatus:
    return StageStatus(wire_name.removeprefix("STAGE_STATUS_"))
