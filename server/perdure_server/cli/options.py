"""Options that several commands take."""

import re
from pathlib import Path
from typing import Annotated

import typer

from perdure import InvalidRequest
from perdure._endpoints import DEFAULT_ADDRESS as DEFAULT_ADDRESS

Address = Annotated[
    str,
    typer.Option(
        envvar="PERDURE_ADDRESS", metavar="HOST:PORT", help="The server, or several with commas between."
    ),
]
Timeout = Annotated[
    float,
    typer.Option(envvar="PERDURE_TIMEOUT", metavar="SECONDS", help="How long to try to reach the server."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")]
PipelineFile = Annotated[Path, typer.Argument(help="A pipeline, in JSON.")]
Labels = Annotated[
    list[str] | None,
    typer.Option("--label", metavar="KEY=VALUE", help="Only with this label. Can be repeated."),
]

Db = Annotated[
    str, typer.Option(envvar="PERDURE_DB", metavar="URL", help="sqlite:///FILE or postgresql://...")
]
JsonLogs = Annotated[
    bool, typer.Option("--json-logs", envvar="PERDURE_JSON_LOGS", help="Log one JSON object a line.")
]

DEFAULT_DB = "sqlite:///perdure.db"
DEFAULT_TIMEOUT = 5

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_duration(text: str | None, flag: str) -> float | None:
    if text is None:
        return None
    if found := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([smhd]?)", text.strip()):
        return float(found[1]) * _UNITS[found[2]]
    raise InvalidRequest(f"{flag} takes seconds, or a number with s, m, h or d, as in 30d, not {text!r}")


def parse_labels(pairs: list[str] | None) -> dict[str, str]:
    labels = {}
    for pair in pairs or []:
        key, equals, labels[key] = pair.partition("=")
        if not equals:
            raise InvalidRequest(f"--label takes KEY=VALUE, not {pair!r}")
    return labels
