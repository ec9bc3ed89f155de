"""The commands that look at runs."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from rich.text import Text

from perdure import Client, ErrorView, LogEntry, RunStatus, RunSummary, RunView, StageView
from perdure_server.cli.options import (
    DEFAULT_ADDRESS,
    DEFAULT_TIMEOUT,
    Address,
    AsJson,
    Labels,
    RunId,
    Timeout,
    parse_labels,
)
from perdure_server.cli.output import coloured, local_time, plain, print_json, print_lines, table

_PREVIEW_LENGTH = 80


def runs(
    status: Annotated[list[str] | None, typer.Option(help="Only with this status. Can be repeated.")] = None,
    name: Annotated[str | None, typer.Option(help="Only runs of this pipeline.")] = None,
    labels: Labels = None,
    limit: Annotated[int, typer.Option(min=1, help="The most runs to list.")] = 50,
    as_json: AsJson = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """List runs, newest first."""
    with Client(address, timeout=timeout) as client:
        found = client.runs(status=status, name=name, labels=parse_labels(labels), limit=limit + 1)

    if as_json:
        print_json(found[:limit])
    elif found:
        print_lines(
            table(["ID", "NAME", "STATUS", "STAGES", "STARTED", "DETAIL"], map(_run_row, found[:limit]))
        )
    else:
        typer.echo("No runs.", err=True)

    if len(found) > limit:
        typer.echo(f"These are the newest {limit}; raise --limit for more.", err=True)


def show(
    run_id: RunId,
    as_json: AsJson = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Show a run: its stages, and why it waits or failed."""
    with Client(address, timeout=timeout) as client:
        view = client.get_run(run_id).view()

    if as_json:
        print_json(view)
    else:
        print_lines(_describe(view))


def logs(
    run_id: Annotated[
        str | None,
        typer.Argument(metavar="[RUN]", help="The run's id. Without it, the application's own lines."),
    ] = None,
    stage: Annotated[str | None, typer.Option(help="Only this stage's lines.")] = None,
    level: Annotated[str, typer.Option(help="This level and above.")] = "DEBUG",
    labels: Labels = None,
    as_json: AsJson = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Print log lines, oldest first."""
    if labels if run_id else stage:
        raise typer.BadParameter("--stage goes with a run, and --label without one")

    with Client(address, timeout=timeout) as client:
        if run_id:
            entries = client.get_run(run_id).logs(stage, level=level)
        else:
            entries = client.logs(labels=parse_labels(labels), level=level)

    if as_json:
        print_json(entries)
    else:
        print_lines(table(None, (row for entry in entries for row in _log_rows(entry))))


def watch(
    run_id: RunId,
    as_json: AsJson = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Print each change of a stage until the run ends. Exits with 1 unless it completed."""
    shown: dict[str, object] = {}
    with Client(address, timeout=timeout) as client:
        for view in client.get_run(run_id).watch():
            states = {name: (stage.status, len(stage.attempts)) for name, stage in view.stages.items()}
            if as_json:
                print_json(view, indent=None)
            else:
                changed = (stage for name, stage in view.stages.items() if shown.get(name) != states[name])
                print_lines(table(None, map(_stage_row, changed)))
            shown.update(states)

    if not as_json:
        print_lines([Text.assemble(f"Run {view.id} ", coloured(view.status))])
    raise typer.Exit(0 if view.status is RunStatus.COMPLETED else 1)


def workers(
    as_json: AsJson = False, address: Address = DEFAULT_ADDRESS, timeout: Timeout = DEFAULT_TIMEOUT
) -> None:
    """List the workers that are asking for work."""
    with Client(address, timeout=timeout) as client:
        found = client.workers()

    if as_json:
        print_json(found)
    elif found:
        print_lines(table(["ID", "HANDLERS"], ([each.id, ", ".join(each.handlers)] for each in found)))
    else:
        typer.echo("No workers.", err=True)


def _run_row(run: RunSummary) -> list[str | Text]:
    progress = f"{run.stage_count - run.open_stage_count}/{run.stage_count}"
    detail = run.waiting_on or (f"stage {run.failed_stage!r}: {_error(run.error)}" if run.error else "")
    return [run.id, run.name, coloured(run.status), progress, local_time(run.created_at), detail]


def _describe(run: RunView) -> Iterator[Text]:
    facts: dict[str, str | Text | None] = {
        "Run": run.id,
        "Name": run.name,
        "Status": coloured(run.status),
        "Waiting on": run.waiting_on,
        "Key": run.idempotency_key,
        "Labels": _pairs(run.labels),
        "Started": local_time(run.created_at),
        "Ended": local_time(run.ended_at) if run.ended_at else None,
        "Schedule": f"{run.schedule}, for {local_time(run.scheduled_for)}" if run.scheduled_for else None,
        "Unread signals": _unread(run),
        "Context": _pairs({key: _preview(value) for key, value in run.values.items()}),
    }
    yield from table(None, ([name, fact] for name, fact in facts.items() if fact))
    yield Text()
    yield from table(
        ["STAGE", "HANDLER", "STATUS", "ATTEMPTS", "DETAIL"], map(_stage_row, run.stages.values())
    )

    if run.error:
        yield Text()
        yield Text(plain(f"Stage {run.failed_stage!r} failed with {run.error.code}:"), style="bold")
        for line in (run.error.traceback or run.error.message).splitlines():
            yield Text(f"  {plain(line)}")


def _unread(run: RunView) -> str:
    names = ", ".join(dict.fromkeys(signal.name for signal in run.unread_signals))
    return f"{run.unread_signal_count} ({_shorten(names)})" if names else ""


def _stage_row(stage: StageView) -> list[str | Text]:
    details = [stage.waiting_on, _error(stage.error) if stage.error else None]
    if stage.output is not None:
        details.append(_preview(stage.output))
    elif stage.progress is not None:
        details.append(f"progress {_preview(stage.progress)}")

    detail = "; ".join(filter(None, details))
    return [stage.name, stage.handler or "-", coloured(stage.status), str(len(stage.attempts)), detail]


def _log_rows(entry: LogEntry) -> Iterator[list[str | Text]]:
    """Further lines of a message are indented under it, so that none can pass for an entry of its own."""
    first, *others = entry.message.split("\n")
    source = f"{entry.stage}[{entry.attempt}]" if entry.stage else _pairs(entry.labels)
    yield [local_time(entry.time), coloured(entry.level), source, first]
    for line in others:
        yield ["", "", "", line]


def _error(error: ErrorView) -> str:
    return f"{error.code}: {_shorten(error.message)}"


def _pairs(entries: Any) -> str:
    return " ".join(f"{key}={value}" for key, value in entries.items())


def _preview(value: Any) -> str:
    return _shorten(json.dumps(value, ensure_ascii=False))


def _shorten(text: str) -> str:
    return text if len(text) <= _PREVIEW_LENGTH else text[: _PREVIEW_LENGTH - 3] + "..."
