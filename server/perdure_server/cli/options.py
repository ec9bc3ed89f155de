"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from perdure import InvalidRequest
from perdure._transport import DEFAULT_ADDRESS as DEFAULT_ADDRESS

Address = Annotated[str, typer.Option(envvar="PERDURE_ADDRESS", metavar="HOST:PORT", help="The server.")]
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

DEFAULT_TIMEOUT = 5


def parse_labels(pairs: list[str] | None) -> dict[str, str]:
    labels = {}
    for pair in pairs or []:
        key, equals, labels[key] = pair.partition("=")
        if not equals:
            raise InvalidRequest(f"--label takes KEY=VALUE, not {pair!r}")
    return labels
