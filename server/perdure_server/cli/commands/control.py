"""The commands that answer a run's waits, and repair it."""

import getpass
from pathlib import Path
from typing import Annotated

import typer

from perdure import InvalidRequest, RerunPreview, RunCancelled
from perdure._shared.endpoints import DEFAULT_ADDRESS
from perdure_server.cli.options import DEFAULT_TIMEOUT, Address, RunName, Timeout
from perdure_server.cli.pipeline_file import parse_json, read_stages
from perdure_server.cli.render.output import escaped, print_json
from perdure_server.cli.run_lookup import run_to_change
from perdure_server.wording import counted

StageName = Annotated[str, typer.Argument(metavar="STAGE", help="The stage's name.")]
By = Annotated[str | None, typer.Option(help="Who decides. By default, your login name.")]

_NAMES_PREVIEWED = 20


def signal(
    run_name: RunName,
    name: Annotated[str, typer.Argument(help="The signal's name.")],
    payload: Annotated[str, typer.Argument(help="Its payload, as JSON.")] = "null",
    signal_id: Annotated[
        str | None, typer.Option("--id", help="A signal with an id seen before is dropped.")
    ] = None,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Send a signal, and print DELIVERED, BUFFERED or DUPLICATE."""
    try:
        value = parse_json(payload)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(
            f"the payload is not valid JSON ({error}); quote a string as '\"text\"'"
        ) from None

    with run_to_change(run_name, address, timeout) as run:
        typer.echo(run.signal(name, value, id=signal_id))


def approve(
    run_name: RunName,
    stage: StageName,
    by: By = None,
    comment: Annotated[str | None, typer.Option(help="Kept with the decision.")] = None,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Approve a stage that is waiting for approval."""
    with run_to_change(run_name, address, timeout) as run:
        run.approve(stage, by=by or getpass.getuser(), comment=comment)
    typer.echo(escaped(f"Approved {stage!r}."))


def reject(
    run_name: RunName,
    stage: StageName,
    reason: Annotated[str, typer.Option(help="Why. It becomes the stage's error.")],
    by: By = None,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Reject a stage that is waiting for approval."""
    with run_to_change(run_name, address, timeout) as run:
        run.reject(stage, reason=reason, by=by or getpass.getuser())
    typer.echo(escaped(f"Rejected {stage!r}."))


def cancel(
    run_name: RunName,
    force: Annotated[bool, typer.Option("--force", help="Let no workflow compensate.")] = False,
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
    """Give workers no more of a run's stages. Those that are running go on."""
    with run_to_change(run_name, address, timeout) as run:
        run.pause()
    typer.echo(f"Paused {run.id}.")


def resume(run_name: RunName, address: Address = DEFAULT_ADDRESS, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
    """Undo a pause."""
    with run_to_change(run_name, address, timeout) as run:
        run.resume()
    typer.echo(f"Resumed {run.id}.")


def rerun(
    run_name: RunName,
    stage: Annotated[str | None, typer.Argument(help="By default, what made the run fail.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Even if a workflow has compensated.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print what it would reset.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="With --dry-run: print JSON.")] = False,
    seen_version: Annotated[
        int | None, typer.Option(help="From --dry-run. Refuse if those stages have changed since.")
    ] = None,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Reset a stage and all that follows from it, and reopen the run."""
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
