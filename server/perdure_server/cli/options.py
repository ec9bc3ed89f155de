"""The options and arguments that several commands share, and the parsers of their values."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, overload

import typer

from perdure import InvalidRequest
from perdure_server.cli import completion
from perdure_server.cli.pipeline_file import parse_json

Address = Annotated[
    str,
    typer.Option(
        envvar="PERDURE_ADDRESS", metavar="HOST:PORT", help="The server, or several separated by commas."
    ),
]
Timeout = Annotated[
    float,
    typer.Option(envvar="PERDURE_TIMEOUT", metavar="SECONDS", help="How long to try to reach the server."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
RUN_HELP = "The run's id, the start of its id, its key, or its idempotency key."
RunName = Annotated[str, typer.Argument(metavar="RUN", help=RUN_HELP, autocompletion=completion.runs)]
StageName = Annotated[str, typer.Argument(metavar="STAGE", help="The stage's name.")]
AppTarget = Annotated[
    str, typer.Argument(metavar="MODULE:APP", help="The App, imported from the current folder.")
]
PipelineFile = Annotated[Path, typer.Argument(help="A pipeline, in YAML or JSON.")]
Labels = Annotated[
    list[str] | None,
    typer.Option("--label", metavar="KEY=VALUE", help="Only with this label. Can be repeated."),
]

Db = Annotated[
    str, typer.Option(envvar="PERDURE_DB", metavar="URL", help="sqlite:///FILE or postgresql://...")
]
Blobs = Annotated[
    str | None,
    typer.Option(
        envvar="PERDURE_BLOBS",
        metavar="FOLDER|URL",
        help="Where blobs are kept: a folder, or s3://BUCKET/PREFIX. The default is a folder beside a SQLite file.",
    ),
]
EncryptionKeyFile = Annotated[
    Path | None,
    typer.Option(
        envvar="PERDURE_ENCRYPTION_KEY_FILE",
        metavar="FILE",
        help="The key with which stored data is encrypted.",
    ),
]
Listen = Annotated[
    str, typer.Option(envvar="PERDURE_LISTEN", metavar="HOST:PORT", help="The address for gRPC.")
]
PublicUrl = Annotated[
    str | None,
    typer.Option(
        envvar="PERDURE_PUBLIC_URL",
        metavar="URL",
        help="The address at which others reach the HTTP port, for signed addresses and webhooks.",
    ),
]
LeaseSeconds = Annotated[
    float,
    typer.Option(envvar="PERDURE_LEASE_SECONDS", help="How long a worker keeps a stage with no heartbeat."),
]
JsonLogs = Annotated[
    bool, typer.Option("--json-logs", envvar="PERDURE_JSON_LOGS", help="Log one JSON object per line.")
]

DEFAULT_DB = "sqlite:///perdure.db"
DEFAULT_HTTP = "127.0.0.1:7421"
DEFAULT_TIMEOUT = 5

_DURATION = re.compile(r"([0-9]+(?:\.[0-9]+)?) ?([smhd]?)")
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


@overload
def parse_duration(text: str, flag: str) -> float: ...
@overload
def parse_duration(text: None, flag: str) -> None: ...
def parse_duration(text: str | None, flag: str) -> float | None:
    if text is None:
        return None
    if found := _DURATION.fullmatch(text.strip()):
        return float(found[1]) * _UNITS[found[2]]
    raise InvalidRequest(f"{flag} takes seconds, or a number with s, m, h or d, as in 30d, not {text!r}")


def parse_past_time(text: str | None, flag: str) -> datetime | None:
    """Parse an ISO time, or a duration that means "this long ago". A time with no UTC offset is local time."""
    if text is None:
        return None
    # The time is tried first, since a date such as 20300102 would also pass for a number of seconds.
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text).astimezone(UTC)
    with suppress(InvalidRequest, OverflowError):
        return datetime.now(UTC) - timedelta(seconds=parse_duration(text, flag))
    raise InvalidRequest(
        f"{flag} takes how long ago, as in 90m or 2d, or a time, as in 2030-01-02T03:04, not {text!r}"
    )


def parse_payload(text: str, noun: str = "payload") -> Any:
    try:
        return parse_json(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(
            f"the {noun} is not valid JSON ({error}); quote a string as '\"text\"'"
        ) from None


def parse_labels(pairs: list[str] | None) -> dict[str, str]:
    labels: dict[str, str] = {}
    for pair in pairs or []:
        key, equals, value = pair.partition("=")
        if not equals:
            raise InvalidRequest(f"--label takes KEY=VALUE, not {pair!r}")
        if labels.setdefault(key, value) != value:
            raise InvalidRequest(f"nothing has both {key}={labels[key]} and {key}={value}; give one of them")
    return labels
