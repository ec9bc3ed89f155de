"""Prints lines, tables and JSON.

Names, payloads and errors come from users, so they are never interpreted as Rich markup or as terminal escape codes.
"""

import dataclasses
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from perdure._payloads.blob import Blob, reference_to
from perdure_server.wording import UNPRINTABLE_IN_A_LINE, spelled_out

_MAX_PADDED_WIDTH = 48
_MIN_WRAPPED_WIDTH = 24

_COLOURS = {
    "COMPLETED": "green",
    "FAILED": "red",
    "UPSTREAM_FAILED": "red",
    "ACCEPTED": "green",
    "REFUSED": "red",
    "ERROR": "red",
    "CRITICAL": "red",
    "RUNNING": "cyan",
    "RETRY_SCHEDULED": "yellow",
    "WAITING_FOR_APPROVAL": "yellow",
    "WAITING_FOR_SIGNAL": "yellow",
    "STALLED": "red",
    "PAUSED": "yellow",
    "WARNING": "yellow",
    "CANCELLING": "magenta",
    "CANCELLED": "magenta",
    "PENDING": "dim",
    "QUEUED": "dim",
    "SKIPPED": "dim",
}


def escaped(text: str) -> str:
    """Return the text as one line, with each control character replaced by a visible escape."""
    return UNPRINTABLE_IN_A_LINE.sub(spelled_out, text)


def coloured(status: str) -> Text:
    return Text(status, style=_COLOURS.get(status, ""))


def local_time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"


def pairs(entries: Mapping[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in entries.items())


def screen_width() -> int | None:
    """Return the terminal's width, or None if standard output is not a terminal."""
    return Console().width if sys.stdout.isatty() else None


def print_lines(lines: Iterable[Text], *, err: bool = False) -> None:
    """Print each line as soon as `lines` yields it, so that a followed log is not delayed in a buffer."""
    console = Console(soft_wrap=True, highlight=False, stderr=err)
    is_styled = console.is_terminal
    for line in lines:
        line.rstrip()
        if is_styled:
            console.print(line)
        else:
            print(line.plain, file=console.file, flush=True)


def table(
    headings: Sequence[str] | None, rows: Iterable[Sequence[str | Text]], width: int | None = None
) -> list[Text]:
    """Lay out rows in aligned columns. No cell is truncated, so that ids can be copied and piped.

    If the screen's `width` is given, a row's last cell is wrapped when the row does not fit.
    """
    cells = [[cell if isinstance(cell, Text) else Text(escaped(cell)) for cell in row] for row in rows]
    if headings:
        cells.insert(0, [Text(heading, style="bold") for heading in headings])

    for column in list(zip(*cells, strict=True))[:-1]:
        column_width = min(max(cell_len(cell.plain) for cell in column), _MAX_PADDED_WIDTH)
        for cell in column:
            cell.pad_right(max(column_width - cell_len(cell.plain), 0))
    return [line for row in cells for line in _fit_row(row, width)]


def _fit_row(row: list[Text], width: int | None) -> list[Text]:
    whole = Text("  ").join(row)
    if width is None or whole.cell_len <= width or not row[-1].plain:
        return [whole]

    *others, last = row
    start = Text("  ").join([*others, Text()])
    if width - start.cell_len < _MIN_WRAPPED_WIDTH:
        return [start, *(Text("    ") + line for line in _wrapped(last, width - 4))]

    first, *rest = _wrapped(last, width - start.cell_len)
    return [start + first, *(Text(" " * start.cell_len) + line for line in rest)]


def _wrapped(text: Text, width: int) -> list[Text]:
    return list(text.wrap(Console(), max(width, 1)))


def print_json(value: Any, indent: int | None = 2) -> None:
    print(json.dumps(value, default=jsonable, indent=indent), flush=True)  # noqa: T201


def jsonable(value: Any) -> Any:
    """Convert a value that `json` can't write by itself. Pass this function as `default`."""
    if isinstance(value, Blob):
        return reference_to(value)
    if isinstance(value, datetime):
        return value.isoformat()
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
