"""The commands that control a run: `cancel`, `pause`, `resume`, `rerun`, `skip`, `append` and `delete`."""

from pathlib import Path
from typing import Annotated

import typer

from perdure import RerunPreview, RunCancelled
from perdure._shared.endpoints import DEFAULT_ADDRESS
from perdure_server.cli.options import DEFAULT_TIMEOUT, Address, RunName, StageName, Timeout
from perdure_server.cli.pipeline_file import read_stages
from perdure_server.cli.render.output import escaped, print_json
from perdure_server.cli.run_lookup import run_to_change
from perdure_server.wording import counted

_NAMES_PREVIEWED = 20


def cancel(
    run_name: RunName,
    force: Annotated[bool, typer.Option("--force", help="Do not let workflows compensate.")] = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Cancel a run. What it has already done is not undone."""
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


def rerun(
    run_name: RunName,
    stage: Annotated[
        str | None, typer.Argument(help="By default, the stages that made the run fail.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Rerun even if a workflow has compensated.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only print which stages would be reset.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="With --dry-run: print JSON.")] = False,
    seen_version: Annotated[
        int | None,
        typer.Option(help="The version that --dry-run printed. Refuse if the stages have changed since."),
    ] = None,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Reset a stage and the stages that depend on it, and reopen the run."""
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
