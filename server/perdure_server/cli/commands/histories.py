"""`perdure history`, which exports workflow histories, and `perdure replay`, which checks code against them."""

from typing import Annotated

import typer

from perdure import App, Client, Conflict, HistoryMismatch, NotFound, StageStatus, VersionView
from perdure._local.replay import replay as replay_history
from perdure._shared.endpoints import DEFAULT_ADDRESS
from perdure_server.cli.app_loader import load_app
from perdure_server.cli.errors import ExitCode
from perdure_server.cli.options import DEFAULT_TIMEOUT, Address, AppTarget, AsJson, RunName, Timeout
from perdure_server.cli.render.output import escaped, print_json, print_lines, screen_width, table
from perdure_server.cli.run_lookup import run_to_read
from perdure_server.cli.run_statuses import OPEN

_READ_ATTEMPTS = 5


def history(
    run_name: RunName,
    as_json: Annotated[
        bool, typer.Option("--json", help="Has no effect: the output is always JSON.")
    ] = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Print a run's workflow histories as JSON, with secrets masked."""
    with run_to_read(run_name, address, timeout) as run:
        print_json(run.history())


def versions(
    as_json: AsJson = False, address: Address = DEFAULT_ADDRESS, timeout: Timeout = DEFAULT_TIMEOUT
) -> None:
    """Count the open runs of each version of each workflow, and say which versions can be deleted."""
    with Client(address, timeout=timeout) as client:
        found = client.versions()

    if as_json:
        print_json(found)
    elif found:
        rows = (
            [each.workflow, str(each.version), f"{each.open_runs:,}", str(each.workers), _advice(each)]
            for each in found
        )
        print_lines(table(["WORKFLOW", "VERSION", "OPEN RUNS", "WORKERS", "NOTE"], rows, screen_width()))
    else:
        typer.echo("No workflow has open runs or a worker.", err=True)


def _advice(version: VersionView) -> str:
    if not version.workers:
        return "no worker has it, so its runs wait"
    return "can be deleted" if version.can_be_deleted else ""


def replay(
    target: AppTarget,
    as_json: AsJson = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Check an app's workflows against the open runs, changing nothing. Exits with 1 if a run would stall."""
    app = load_app(target)
    checked, mismatches, unknown_workflows = 0, dict[str, str](), set[str]()

    with Client(address, timeout=timeout) as client:
        for run in client.runs(status=OPEN):
            if run.is_waiting_for_turn and run.stage_count == 1:
                # The run has no steps to replay, and one key can have a great many such runs.
                continue
            try:
                checked += _check_run(app, client, run.id, unknown_workflows)
            except HistoryMismatch as mismatch:
                checked += 1
                mismatches[run.id] = str(mismatch)

    if as_json:
        print_json(
            {"checked": checked, "would_stall": mismatches, "unknown_workflows": sorted(unknown_workflows)}
        )
    else:
        _report(checked, mismatches, unknown_workflows)
    raise typer.Exit(ExitCode.ERROR if mismatches else ExitCode.OK)


def _report(checked: int, mismatches: dict[str, str], unknown_workflows: set[str]) -> None:
    for run_id, mismatch in mismatches.items():
        typer.echo(escaped(f"{run_id}: {mismatch}"))
    if unknown_workflows:
        typer.echo(
            escaped(
                f"Not checked, since the app has no such workflow or entity: {', '.join(sorted(unknown_workflows))}"
            )
        )
    typer.echo(f"Open runs checked: {checked}. Would stall: {len(mismatches)}.")


def _check_run(app: App, client: Client, run_id: str, unknown_workflows: set[str]) -> bool:
    """Replay the run's open workflows, and return whether the app defines any of them.

    The names of the workflows that the app does not define are added to `unknown_workflows`. Raises
    `HistoryMismatch` if a workflow's code does not match its history.
    """
    try:
        return _replay_open_workflows(app, client, run_id, unknown_workflows, unmasked=True)
    except HistoryMismatch:
        # This error could quote a secret, so replay the masked history to get an error that is safe to print.
        _replay_open_workflows(app, client, run_id, unknown_workflows, unmasked=False)
        raise HistoryMismatch("its workflow does not fit its history, in a value that is secret") from None


def _replay_open_workflows(
    app: App, client: Client, run_id: str, unknown_workflows: set[str], *, unmasked: bool
) -> bool:
    for reads_left in reversed(range(_READ_ATTEMPTS)):
        try:
            recorded = client.get_run(run_id).history(unmasked=unmasked)
            break
        except NotFound:
            return False
        except Conflict:
            if not reads_left:
                raise

    still_open = [each for each in recorded["workflows"] if not _status(each["status"]).is_terminal]
    unknown_workflows.update(each["handler"] for each in still_open if each["handler"] not in app.handlers)
    known = [each for each in still_open if each["handler"] in app.handlers]
    replay_history(app, {**recorded, "workflows": known})
    return bool(known)


def _status(wire_name: str) -> StageStatus:
    return StageStatus(wire_name.removeprefix("STAGE_STATUS_"))
