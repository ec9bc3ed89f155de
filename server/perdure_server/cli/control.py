"""The commands that start runs, answer their waits, and repair them."""

import getpass
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from perdure import Client, InvalidRequest, Run, RunCancelled
from perdure_server.cli.options import DEFAULT_ADDRESS, DEFAULT_TIMEOUT, Address, PipelineFile, RunId, Timeout
from perdure_server.cli.output import plain, print_json
from perdure_server.cli.pipeline_file import parse_json, read_pipeline, read_stages

StageName = Annotated[str, typer.Argument(metavar="STAGE", help="The stage's name.")]
By = Annotated[str | None, typer.Option(help="Who decides. By default, your login name.")]


@contextmanager
def _run(run_id: str, address: str, timeout: float, done: str = "") -> Iterator[Run[Any]]:
    with Client(address, timeout=timeout) as client:
        yield client.get_run(run_id)
    if done:
        typer.echo(plain(done))


def start(
    file: PipelineFile,
    idempotency_key: Annotated[str | None, typer.Option(help="Start at most one run with this key.")] = None,
    delay: Annotated[float | None, typer.Option(metavar="SECONDS", help="Begin this much later.")] = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Print the result; exit with 1 if there is none.")
    ] = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Start a pipeline from a file, and print the run's id."""
    with Client(address, timeout=timeout) as client:
        run = client.start(read_pipeline(file), idempotency_key=idempotency_key, delay=delay)
        typer.echo(run.id, err=wait)
        if wait:
            print_json(run.result())


def signal(
    run_id: RunId,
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

    with _run(run_id, address, timeout) as run:
        typer.echo(run.signal(name, value, id=signal_id))


def approve(
    run_id: RunId,
    stage: StageName,
    by: By = None,
    comment: Annotated[str | None, typer.Option(help="Kept with the decision.")] = None,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Approve a stage that is waiting for approval."""
    with _run(run_id, address, timeout, f"Approved {stage!r}.") as run:
        run.approve(stage, by=by or getpass.getuser(), comment=comment)


def reject(
    run_id: RunId,
    stage: StageName,
    reason: Annotated[str, typer.Option(help="Why. It becomes the stage's error.")],
    by: By = None,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Reject a stage that is waiting for approval."""
    with _run(run_id, address, timeout, f"Rejected {stage!r}.") as run:
        run.reject(stage, reason=reason, by=by or getpass.getuser())


def cancel(
    run_id: RunId,
    force: Annotated[bool, typer.Option("--force", help="Let no workflow compensate.")] = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Cancel a run. What it has already done is not undone."""
    with _run(run_id, address, timeout) as run:
        run.cancel(force=force)
        try:
            run.result(timeout=0)
        except RunCancelled:
            typer.echo(f"Cancelled {run_id}.")
        except TimeoutError:
            typer.echo(f"Cancelling {run_id}: its workflow may compensate first. Add --force to skip that.")


def pause(run_id: RunId, address: Address = DEFAULT_ADDRESS, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
    """Give workers no more of a run's stages. Those that are running go on."""
    with _run(run_id, address, timeout, f"Paused {run_id}.") as run:
        run.pause()


def resume(run_id: RunId, address: Address = DEFAULT_ADDRESS, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
    """Undo a pause."""
    with _run(run_id, address, timeout, f"Resumed {run_id}.") as run:
        run.resume()


def rerun(
    run_id: RunId,
    stage: Annotated[str | None, typer.Argument(help="By default, what made the run fail.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Even if a workflow has compensated.")] = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Reset a stage and all that follows from it, and reopen the run."""
    with _run(run_id, address, timeout, f"Rerunning {run_id}.") as run:
        run.rerun(stage, force=force)


def skip(
    run_id: RunId, stage: StageName, address: Address = DEFAULT_ADDRESS, timeout: Timeout = DEFAULT_TIMEOUT
) -> None:
    """End an open or failed stage as SKIPPED, and let its dependents run."""
    with _run(run_id, address, timeout, f"Skipped {stage!r}.") as run:
        run.skip(stage)


def append(
    run_id: RunId,
    file: Annotated[Path, typer.Argument(help="A JSON list of stages.")],
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Add stages at the end of an open run."""
    stages = read_stages(file)
    with _run(run_id, address, timeout, f"Appended to {run_id}.") as run:
        run.append(*stages)


def delete(run_id: RunId, address: Address = DEFAULT_ADDRESS, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
    """Remove an ended run, with its logs."""
    with _run(run_id, address, timeout, f"Deleted {run_id}.") as run:
        run.delete()
