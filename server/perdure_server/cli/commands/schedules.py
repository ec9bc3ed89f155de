"""The `perdure schedule` commands, which manage schedules."""

from datetime import datetime
from typing import Annotated, Any

import typer
from rich.text import Text

from perdure import Client, InvalidRequest, ScheduleView
from perdure._shared.endpoints import DEFAULT_ADDRESS
from perdure._shared.zones import zone
from perdure_server.cli.options import (
    DEFAULT_TIMEOUT,
    Address,
    AsJson,
    PipelineFile,
    Timeout,
)
from perdure_server.cli.pipeline_file import read_pipeline
from perdure_server.cli.render.output import coloured, escaped, print_json, print_lines, table
from perdure_server.wording import schedule_timing

commands = typer.Typer(help="Start runs on a schedule.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="The schedule's name.")]
_TIME_HELP = "An ISO time with its offset, such as 2030-01-02T03:04+01:00."
_HEADINGS = ["NAME", "PIPELINE", "WHEN", "OVERLAP", "NEXT", "QUEUED"]


@commands.command()
def put(
    name: Name,
    file: PipelineFile,
    cron: Annotated[str | None, typer.Option(help="Five fields, or a word like @daily.")] = None,
    every: Annotated[float | None, typer.Option(metavar="SECONDS", help="A fixed interval.")] = None,
    at: Annotated[
        str | None, typer.Option(metavar="TIME", help=f"Run once, at this time. {_TIME_HELP}")
    ] = None,
    timezone: Annotated[str | None, typer.Option(help="An IANA zone. By default UTC.")] = None,
    overlap: Annotated[str, typer.Option(help="skip, queue, replace or allow.")] = "skip",
    catch_up: Annotated[str, typer.Option(help="After downtime: latest, none or all.")] = "latest",
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Create or replace a schedule."""
    rules: dict[str, Any] = {
        "overlap": overlap,
        "catch_up": catch_up,
        "at": None if at is None else _time(at, "--at"),
    }
    with Client(address, timeout=timeout) as client:
        schedule = client.schedules.put(
            name, read_pipeline(file), cron=cron, every=every, timezone=timezone, **rules
        )
    print_lines(table(_HEADINGS, [_row(schedule)]))


@commands.command("list")
def list_all(
    as_json: AsJson = False, address: Address = DEFAULT_ADDRESS, timeout: Timeout = DEFAULT_TIMEOUT
) -> None:
    """List the schedules."""
    with Client(address, timeout=timeout) as client:
        schedules = client.schedules.list()

    if as_json:
        print_json(schedules)
    elif schedules:
        print_lines(table(_HEADINGS, map(_row, schedules)))
    else:
        typer.echo("No schedules.", err=True)


@commands.command()
def show(
    name: Name,
    limit: Annotated[int, typer.Option(min=1, help="The most ticks to list.")] = 20,
    as_json: AsJson = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Show a schedule, and the outcomes of its latest ticks."""
    with Client(address, timeout=timeout) as client:
        schedule, ticks = client.schedules.get(name), client.schedules.ticks(name, limit)

    if as_json:
        print_json({**vars(schedule), "ticks": ticks})
        return

    rows: list[list[str | Text]] = [
        [_with_offset(tick.scheduled_for), coloured(tick.outcome), tick.run_id or tick.reason or ""]
        for tick in ticks
    ]
    print_lines(
        [*table(_HEADINGS, [_row(schedule)]), Text(), *table(["TICK", "OUTCOME", "RUN OR REASON"], rows)]
    )


@commands.command()
def upcoming(
    name: Name,
    count: Annotated[int, typer.Option(min=1, help="How many times to print.")] = 10,
    as_json: AsJson = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Print a schedule's next times, in the schedule's time zone."""
    with Client(address, timeout=timeout) as client:
        own_zone = zone(client.schedules.get(name).timezone)
        times = [time.astimezone(own_zone) for time in client.schedules.upcoming(name, count)]

    if as_json:
        print_json(times)
    else:
        print_lines(Text(time.isoformat(timespec="seconds")) for time in times)


@commands.command()
def pause(name: Name, address: Address = DEFAULT_ADDRESS, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
    """Pause a schedule, so that it starts no runs."""
    with Client(address, timeout=timeout) as client:
        client.schedules.pause(name)
    typer.echo(escaped(f"Paused {name!r}."))


@commands.command()
def resume(name: Name, address: Address = DEFAULT_ADDRESS, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
    """Resume a paused schedule, from its next tick."""
    with Client(address, timeout=timeout) as client:
        client.schedules.resume(name)
    typer.echo(escaped(f"Resumed {name!r}."))


@commands.command()
def trigger(name: Name, address: Address = DEFAULT_ADDRESS, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
    """Start a run now, and print its id."""
    with Client(address, timeout=timeout) as client:
        typer.echo(client.schedules.trigger(name).id)


@commands.command()
def backfill(
    name: Name,
    start: Annotated[str, typer.Argument(help=_TIME_HELP)],
    end: Annotated[str, typer.Argument(help="An ISO time, like START. Both ends are included.")],
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Queue a run for each past tick between START and END that has no run."""
    with Client(address, timeout=timeout) as client:
        typer.echo(
            f"Ticks queued: {client.schedules.backfill(name, _time(start, 'start'), _time(end, 'end'))}"
        )


@commands.command()
def delete(name: Name, address: Address = DEFAULT_ADDRESS, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
    """Remove a schedule. The runs that it started continue."""
    with Client(address, timeout=timeout) as client:
        client.schedules.delete(name)
    typer.echo(escaped(f"Deleted {name!r}."))


def _time(text: str, field: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise InvalidRequest(
            f"{field} must be an ISO time, such as 2030-01-02T03:04+01:00, not {text!r}"
        ) from None


def _with_offset(time: datetime) -> str:
    """Write a local time with its offset, since it stands beside a cron line that may be in another zone."""
    return time.astimezone().isoformat(" ", "seconds")


def _row(schedule: ScheduleView) -> list[str]:
    at = _with_offset(schedule.at) if schedule.at else None
    when = schedule_timing(cron=schedule.cron, timezone=schedule.timezone, at=at, every=schedule.every)

    never = "paused" if schedule.paused else "never"
    following = _with_offset(schedule.next_at) if schedule.next_at else never
    return [schedule.name, schedule.pipeline, when, schedule.overlap, following, str(schedule.queued_ticks)]
