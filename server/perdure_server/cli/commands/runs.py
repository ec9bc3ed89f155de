"""The commands that inspect runs and workers: `runs`, `show`, `watch` and `workers`."""

from typing import Annotated, Any

import typer

from perdure import Client, PerdureError, Run, RunStatus
from perdure._shared.endpoints import DEFAULT_ADDRESS
from perdure._shared.status_codes import NO_SUCH_METHOD
from perdure_server.cli.errors import ExitCode
from perdure_server.cli.key_queue import waiting_behind
from perdure_server.cli.options import DEFAULT_TIMEOUT, Address, AsJson, RunName, Timeout
from perdure_server.cli.outline_reader import OutlineReader
from perdure_server.cli.render.next_steps import Commands
from perdure_server.cli.render.output import (
    escaped,
    print_json,
    print_lines,
    screen_width,
    table,
)
from perdure_server.cli.render.progress import hint_on_interrupt, watch_until_ended
from perdure_server.cli.render.run_report import Waiters, report
from perdure_server.cli.render.run_table import run_table
from perdure_server.cli.run_details import with_details
from perdure_server.cli.run_filters import RunFilters, with_run_filters
from perdure_server.cli.run_listing import matching_runs
from perdure_server.cli.run_lookup import find_run

_STAGES_SHOWN = 60
_EXIT_OF_STATUS = {
    RunStatus.COMPLETED: ExitCode.OK,
    RunStatus.FAILED: ExitCode.RUN_FAILED,
    RunStatus.CANCELLED: ExitCode.RUN_CANCELLED,
}


@with_run_filters
def runs(
    filters: RunFilters,
    limit: Annotated[int, typer.Option(min=1, help="The most runs to list.")] = 50,
    as_json: AsJson = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """List runs, newest first, with the reason that each is waiting or has failed."""
    with Client(address, timeout=timeout) as client:
        found = list(matching_runs(client, filters.request(), limit + 1))

    if as_json:
        print_json(found[:limit])
    elif found:
        print_lines(run_table(found[:limit], screen_width()))
    elif filters.given():
        has_method = "." in (filters.name or "")
        typer.echo(
            "No runs match."
            + (" For an entity's calls, --name takes the entity alone." if has_method else ""),
            err=True,
        )
    else:
        typer.echo("No runs. `perdure start FILE` starts one.", err=True)

    if len(found) > limit:
        typer.echo(f"These are the newest {limit}; raise --limit for more.", err=True)


def show(
    run_name: RunName,
    in_full: Annotated[bool, typer.Option("--all", help="Every stage, and the whole traceback.")] = False,
    exit_status: Annotated[
        bool,
        typer.Option(
            "--exit-status", help="Exit with 3 if the run failed, 4 if it was cancelled, 5 if it is open."
        ),
    ] = False,
    as_json: AsJson = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Show why a run waits or failed, its stages, and what to do next."""
    with Client(address, timeout=timeout) as client:
        run, lasting_name = find_run(client, run_name)
        if as_json:
            print_json(view := run.view())
            status = view.status
        else:
            reader = OutlineReader(run, None if in_full else _STAGES_SHOWN)
            outline = with_details(run, reader.read(), in_full=in_full)
            waiters = Waiters(
                waiting_behind(client, outline.run),
                reader.unread_calls() if outline.unread_signals else set(),
            )
            commands = Commands(lasting_name, address)
            print_lines(report(outline, waiters, _streams(run), commands, screen_width(), in_full=in_full))
            status = outline.run.status

    if exit_status:
        raise typer.Exit(_EXIT_OF_STATUS.get(status, ExitCode.RUN_OPEN))


def _streams(run: Run[Any]) -> list[str]:
    """Return the names of the run's streams. A server that is too old to have streams gives none."""
    try:
        return run.streams()
    except PerdureError as error:
        if str(error).startswith(NO_SUCH_METHOD):
            return []
        raise


def watch(
    run_name: RunName,
    every_stage: Annotated[
        bool, typer.Option("--all", help="Print a line for each change of every stage, however many.")
    ] = False,
    as_json: AsJson = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Show a run's progress until it ends. Exits with 1 unless it completed."""
    with Client(address, timeout=timeout) as client:
        run, lasting_name = find_run(client, run_name)
        with hint_on_interrupt(commands := Commands(lasting_name, address)):
            if as_json:
                for view in run.watch():
                    print_json(view, indent=None)
                status = view.status
            else:
                status = watch_until_ended(run, commands, every_stage=every_stage)

    raise typer.Exit(ExitCode.OK if status is RunStatus.COMPLETED else ExitCode.ERROR)


def workers(
    as_json: AsJson = False, address: Address = DEFAULT_ADDRESS, timeout: Timeout = DEFAULT_TIMEOUT
) -> None:
    """List the workers that are asking for work."""
    with Client(address, timeout=timeout) as client:
        found = client.workers()

    if as_json:
        print_json(found)
    elif found:
        rows = (
            [each.id, each.sdk or "-", ", ".join([*each.handlers, *map("queue: {}".format, each.queues)])]
            for each in found
        )
        print_lines(table(["ID", "SDK", "HANDLERS"], rows, screen_width()))
        if clashes := sorted({name for each in found for name in each.clashes}):
            typer.echo(
                escaped(f"Workers have different functions under these names: {', '.join(clashes)}"), err=True
            )
    else:
        typer.echo("No workers. `perdure worker MODULE:APP` starts one.", err=True)
