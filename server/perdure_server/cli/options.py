"""The options and arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from perdure_server.cli import completion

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
