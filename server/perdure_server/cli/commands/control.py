"""The commands that control a run: `cancel`, `pause`, `resume`, `rerun`, `skip`, `append` and `delete`."""

from pathlib import Path
from typing import Annotated

import typer

from perdure import RerunPreview, RunCancelled
from perdure._shared.endpoints import DEFAULT_ADDRESS
from perdure_server.cli import completion
from perdure_server.cli.bulk.actions import CANCEL, RERUN
from perdure_server.cli.bulk.flow import act_on_many
from perdure_server.cli.options import DEFAULT_TIMEOUT, RUN_HELP, Address, RunName, StageName, Timeout
from perdure_server.cli.pipeline_file import read_stages
from perdure_server.cli.render.output import escaped, print_json
from perdure_server.cli.run_filters import RunFilters, with_run_filters
from perdure_server.cli.run_lookup import run_to_change
from perdure_server.wording import counted

_NAMES_PREVIEWED = 20

_RunUnlessFiltered = Annotated[
    str | None, typer.Argument(metavar="RUN", help=RUN_HELP, autocompletion=completion.runs)
]
_Yes = Annotated[bool, typer.Option("--yes", "-y", help="With filters: do not ask first.")]


def _require_run_or_filters(run_name: str | None, filters: RunFilters, example: str) -> None:
    if run_name is None and not filters.given():
        raise typer.BadParameter(f"give a RUN, or filters such as {example}")
    if run_name is not None and filters.given():
        raise typer.BadParameter(f"give a RUN or filters ({', '.join(filters.given())}), not both")


@with_run_filters
def cancel(
    filters: RunFilters,
    run_name: _RunUnlessFiltered = None,
    force: Annotated[bool, typer.Option("--force", help="Do not let workflows compensate.")] = False,
    yes: _Yes = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="With filters: only count the runs.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="With filters: print JSON.")] = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Cancel a run, or the open runs that match filters. What a run has already done is not undone."""
    _require_run_or_filters(run_name, filters, "--status open")
    if run_name is None:
        act_on_many(CANCEL, filters, address, timeout, force=force, yes=yes, dry_run=dry_run, as_json=as_json)
        return
    if dry_run or as_json:
        raise typer.BadParameter("--dry-run and --json go with filters, not with a RUN")

    with run_to_change(run_name, address, timeout) as run:
        run.cancel(force=force)
        try:
            run.result(timeout=0)
        except RunCancelled:
            typer.echo(f"Cancelled {run.id}.")
        except TimeoutError:
            typer.echo(f"Cancelling {run.id}: its workflow may compensate first. Add --force to skip that.")


def pause(run_name: RunName, address: Address = DEFAULT_ADDRESS, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
    """Stop sending a run's stages to workers. Stages that are already running continue."""
    with run_to_change(run_name, address, timeout) as run:
        run.pause()
    typer.echo(f"Paused {run.id}.")


def resume(run_name: RunName, address: Address = DEFAULT_ADDRESS, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
    """Resume a paused run."""
    with run_to_change(run_name, address, timeout) as run:
        run.resume()
    typer.echo(f"Resumed {run.id}.")


@with_run_filters
def rerun(
    filters: RunFilters,
    run_name: _RunUnlessFiltered = None,
    stage: Annotated[
        str | None, typer.Argument(help="By default, the stages that made the run fail.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Rerun even if a workflow has compensated.")] = False,
    yes: _Yes = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only print which stages would be reset, or count the runs.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="With --dry-run or filters: print JSON.")] = False,
    seen_version: Annotated[
        int | None,
        typer.Option(help="The version that --dry-run printed. Refuse if the stages have changed since."),
    ] = None,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Reset a stage and the stages that depend on it, and reopen the run. With filters, rerun many failed runs."""
    _require_run_or_filters(run_name, filters, "--status failed")
    if run_name is None:
        if seen_version is not None:
            raise typer.BadParameter("--seen-version goes with a RUN, not with filters")
        act_on_many(RERUN, filters, address, timeout, force=force, yes=yes, dry_run=dry_run, as_json=as_json)
        return
    if as_json and not dry_run:
        raise typer.BadParameter("--json goes with --dry-run")

    with run_to_change(run_name, address, timeout) as run:
        if dry_run:
            (print_json if as_json else _print_preview)(run.preview_rerun(stage, force=force))
        else:
            run.rerun(stage, force=force, seen_version=seen_version)
            typer.echo(f"Rerunning {run.id}.")


def _print_preview(preview: RerunPreview) -> None:
    effects = [
        (f"run {counted(preview.reset_count, 'stage')} again", preview.reset, preview.reset_count),
        (f"remove {counted(preview.removed_count, 'stage')}", preview.removed, preview.removed_count),
        (f"resume {counted(preview.resumed_count, 'workflow')}", preview.resumed, preview.resumed_count),
        (
            f"repeat {counted(preview.completed_count, 'completed stage')}, whose effects may happen again",
            preview.completed,
            preview.completed_count,
        ),
    ]
    for effect, names, count in effects:
        if count:
            typer.echo(f"Would {effect}:")
        for name in names[:_NAMES_PREVIEWED]:
            typer.echo(f"  {escaped(name)}")
        if count > _NAMES_PREVIEWED:
            typer.echo(f"  and {count - _NAMES_PREVIEWED:,} more")
    typer.echo(f"To do this only if those stages stay as they are, give --seen-version {preview.version}.")
    typer.echo("Nothing was changed.")


def skip(
    run_name: RunName,
    stage: StageName,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """End an open or failed stage as SKIPPED, and let its dependents run."""
    with run_to_change(run_name, address, timeout) as run:
        run.skip(stage)
    typer.echo(escaped(f"Skipped {stage!r}."))


def append(
    run_name: RunName,
    file: Annotated[Path, typer.Argument(help="A list of stages, in YAML or JSON.")],
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Add stages at the end of an open run."""
    stages = read_stages(file)
    with run_to_change(run_name, address, timeout) as run:
        run.append(*stages)
    typer.echo(f"Appended to {run.id}.")


def delete(run_name: RunName, address: Address = DEFAULT_ADDRESS, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
    """Remove an ended run, with its logs."""
    with run_to_change(run_name, address, timeout) as run:
        run.delete()
    typer.echo(f"Deleted {run.id}.")
