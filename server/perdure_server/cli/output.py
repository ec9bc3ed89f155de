"""Prints for people and for scripts. Users' text stays text: it is never markup, nor a terminal escape."""

import dataclasses
import json
import logging
import re
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_WIDEST_PADDING = 48

_COLOURS = {
    "COMPLETED": "green",
    "FAILED": "red",
    "UPSTREAM_FAILED": "red",
    "ERROR": "red",
    "CRITICAL": "red",
    "RUNNING": "cyan",
    "RETRY_SCHEDULED": "yellow",
    "WAITING_FOR_APPROVAL": "yellow",
    "STALLED": "red",
    "PAUSED": "yellow",
    "WARNING": "yellow",
    "CANCELLED": "magenta",
}


def plain(text: str) -> str:
    """One line, with control characters spelled out."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def coloured(status: str) -> Text:
    return Text(status, style=_COLOURS.get(status, ""))


def local_time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"


def print_lines(lines: Iterable[Text]) -> None:
    console = Console(soft_wrap=True, highlight=False)
    for line in lines:
        line.rstrip()
        if console.is_terminal:
            console.print(line)
        else:
            print(line.plain)  # noqa: T201
    sys.stdout.flush()


def table(headings: Sequence[str] | None, rows: Iterable[Sequence[str | Text]]) -> list[Text]:
    """Aligned columns that are never cut or wrapped, so that ids can be copied and piped."""
    cells = [[cell if isinstance(cell, Text) else Text(plain(cell)) for cell in row] for row in rows]
    if headings:
        cells.insert(0, [Text(heading, style="bold") for heading in headings])

    for column in list(zip(*cells, strict=True))[:-1]:
        width = min(max(cell_len(cell.plain) for cell in column), _WIDEST_PADDING)
        for cell in column:
            cell.pad_right(max(width - cell_len(cell.plain), 0))
    return [Text("  ").join(row) for row in cells]


def print_json(value: Any, indent: int | None = 2) -> None:
    print(json.dumps(value, default=_jsonable, indent=indent), flush=True)  # noqa: T201


def _jsonable(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.isoformat()
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def log_to_stderr(*, as_json: bool = False) -> None:
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s", "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(_JsonFormatter() if as_json else text)
    logging.basicConfig(handlers=[handler])
    logging.getLogger("perdure").setLevel(logging.INFO)
