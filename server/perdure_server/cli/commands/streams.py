"""`perdure stream`, which follows one of a run's streams."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any

import typer

from perdure import Chunk, Client, Run, RunStatus, Unavailable
from perdure._shared.endpoints import DEFAULT_ADDRESS
from perdure._shared.limits import DEFAULT_STREAM
from perdure_server.cli.errors import ExitCode
from perdure_server.cli.options import DEFAULT_TIMEOUT, Address, AsJson, RunName, Timeout
from perdure_server.cli.outline_reader import OutlineReader
from perdure_server.cli.render.output import escaped, print_json, print_lines
from perdure_server.cli.render.run_report import headline, stream_names
from perdure_server.cli.render.stream_text import StreamPrinter
from perdure_server.cli.run_lookup import find_run

# How long a stream may stay empty before the run's other streams are named.
_EMPTY_SECONDS = 2


def stream(
    run_name: RunName,
    name: Annotated[str, typer.Argument(metavar="[NAME]", help="The stream's name.")] = DEFAULT_STREAM,
    after: Annotated[
        int, typer.Option(min=0, metavar="OFFSET", help="Begin after the chunk with this offset.")
    ] = 0,
    as_json: AsJson = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Print what a run emits, until it ends. Exits with 1 unless it completed."""
    with Client(address, timeout=timeout) as client:
        run = find_run(client, run_name).run
        chunks = run.stream(name, after=after)
        _explain_if_empty(run, name)
        if as_json:
            for chunk in chunks:
                print_json(chunk, indent=None)
        else:
            _print_text(chunks, after)
        summary = OutlineReader(run, 1).read().run

    if summary.status is not RunStatus.COMPLETED:
        print_lines(headline(summary), err=True)
        raise typer.Exit(ExitCode.ERROR)


def _print_text(chunks: Iterable[Chunk], after: int) -> None:
    printer = StreamPrinter(after)
    try:
        for chunk in chunks:
            printer.add(chunk)
    finally:
        printer.end_line()


def _explain_if_empty(run: Run[Any], name: str) -> None:
    """Wait until the stream has a chunk, the run has other streams, or the run has ended. Say so if it is empty."""
    others: list[str] = []
    has_ended = False
    while not (others or has_ended):
        with suppress(TimeoutError):
            if next(run.stream(name, timeout=_EMPTY_SECONDS), None) is not None:
                return
            has_ended = True
        with suppress(Unavailable):
            others = run.streams()

    if name not in others:
        empty = f"Stream {name!r} is empty{'' if has_ended else ' so far'}."
        hint = f" The run's streams are: {stream_names(others)}" if others else ""
        typer.echo(escaped(empty + hint), err=True)
