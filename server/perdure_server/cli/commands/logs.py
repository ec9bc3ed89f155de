"""`perdure logs`, which prints or follows stored log lines."""

from collections.abc import Iterable, Iterator
from typing import Annotated

import typer
from rich.cells import cell_len
from rich.text import Text

from perdure import Client, LogEntry
from perdure._shared.endpoints import DEFAULT_ADDRESS
from perdure_server.cli import completion
from perdure_server.cli.option_values import parse_labels
from perdure_server.cli.options import DEFAULT_TIMEOUT, RUN_HELP, Address, AsJson, Labels, Timeout
from perdure_server.cli.render.output import coloured, escaped, local_time, pairs, print_json, print_lines
from perdure_server.cli.run_lookup import find_run

_LEVEL_WIDTH = len("WARNING")
_WIDEST_SOURCE = 32


def logs(
    run_name: Annotated[
        str | None,
        typer.Argument(
            metavar="[RUN]",
            help=f"{RUN_HELP} Without RUN, print the lines that belong to no run.",
            autocompletion=completion.runs,
        ),
    ] = None,
    stage: Annotated[str | None, typer.Option(help="Only this stage's lines.")] = None,
    level: Annotated[
        str, typer.Option(help="This level and above.", autocompletion=completion.levels)
    ] = "DEBUG",
    labels: Labels = None,
    tail: Annotated[
        int | None, typer.Option("--tail", "-n", min=0, metavar="N", help="Begin with the last N lines.")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing new lines until the run ends.")
    ] = False,
    as_json: AsJson = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Print log lines, oldest first."""
    if (stage and run_name is None) or (labels and run_name is not None):
        raise typer.BadParameter("--stage goes with a run, and --label without one")

    with Client(address, timeout=timeout) as client:
        entries: Iterable[LogEntry]
        if run_name is None:
            read = client.follow_logs if follow else client.logs
            entries = read(labels=parse_labels(labels), level=level, tail=tail)
        else:
            run = find_run(client, run_name).run
            entries = (run.follow_logs if follow else run.logs)(stage, level=level, tail=tail)

        if not as_json:
            print_lines(_lines(entries))
        elif follow:
            for entry in entries:
                print_json(entry, indent=None)
        else:
            print_json(entries)

    if entries == [] and not as_json:
        typer.echo("No log lines.", err=True)


def _lines(entries: Iterable[LogEntry]) -> Iterator[Text]:
    """Format the entries in columns.

    A message's later lines are indented under its first line, so that they can't be mistaken for new entries.
    """
    widest = max((cell_len(_source(each)) for each in entries), default=0) if isinstance(entries, list) else 0

    for entry in entries:
        source, level = Text(_source(entry), "dim"), coloured(entry.level)
        widest = min(max(widest, source.cell_len), _WIDEST_SOURCE)
        source.pad_right(max(widest - source.cell_len, 0))
        level.pad_right(max(_LEVEL_WIDTH - level.cell_len, 0))

        start = Text("  ").join([Text(local_time(entry.time), "dim"), level, *filter(None, [source]), Text()])
        first, *others = map(escaped, entry.message.split("\n"))
        yield start + first
        yield from (Text(" " * start.cell_len + line) for line in others)


def _source(entry: LogEntry) -> str:
    return escaped(f"{entry.stage}[{entry.attempt}]" if entry.stage else pairs(entry.labels))
