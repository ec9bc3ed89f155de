"""`perdure server`, which runs a server until it is told to stop."""

import gc
import resource
import signal
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from perdure._shared.endpoints import DEFAULT_ADDRESS
from perdure_server.cli.option_values import parse_duration
from perdure_server.cli.options import (
    DEFAULT_DB,
    DEFAULT_HTTP,
    Blobs,
    Db,
    EncryptionKeyFile,
    JsonLogs,
    LeaseSeconds,
    Listen,
    PublicUrl,
)
from perdure_server.cli.process.allocator import configure_allocator
from perdure_server.cli.process.log_format import log_to_stderr
from perdure_server.cli.process.stop_signals import event_set_by

_OPEN_FILES = 8_192


def server(
    db: Db = DEFAULT_DB,
    listen: Listen = DEFAULT_ADDRESS,
    http: Annotated[
        str | None,
        typer.Option(
            envvar="PERDURE_HTTP",
            metavar="HOST:PORT",
            help="The address for the HTTP API, the dashboard, health and metrics, or 'off'.",
            show_default=DEFAULT_HTTP,
        ),
    ] = None,
    public_url: PublicUrl = None,
    lease_seconds: LeaseSeconds = 30,
    retention: Annotated[
        str | None,
        typer.Option(
            envvar="PERDURE_RETENTION",
            metavar="TIME",
            help="Delete runs this long after they end, as in 30d.",
        ),
    ] = None,
    blobs: Blobs = None,
    encryption_key_file: EncryptionKeyFile = None,
    tls_cert: Annotated[
        Path | None, typer.Option(envvar="PERDURE_TLS_CERT", help="A PEM certificate chain.")
    ] = None,
    tls_key: Annotated[
        Path | None, typer.Option(envvar="PERDURE_TLS_KEY", help="The certificate's private key.")
    ] = None,
    behind_tls_proxy: Annotated[
        bool,
        typer.Option("--behind-tls-proxy", envvar="PERDURE_BEHIND_TLS_PROXY", help="A proxy provides TLS."),
    ] = False,
    json_logs: JsonLogs = False,
) -> None:
    """Store and schedule runs, until SIGTERM or Ctrl-C."""
    configure_allocator()
    _allow_many_connections()
    log_to_stderr(as_json=json_logs)

    async def serve() -> None:
        stop = event_set_by(signal.SIGTERM, signal.SIGINT)

        # Imported here, so that the other commands start without the database libraries.
        from perdure_server.rpc.listening import Protection
        from perdure_server.server import Settings, serving

        settings = Settings(
            db,
            listen,
            lease_seconds,
            http=None if http == "off" else http or DEFAULT_HTTP,
            needs_http=bool(http),
            retention=parse_duration(retention, "--retention"),
            blobs=blobs,
            encryption_key_file=encryption_key_file,
            protection=Protection(tls_cert, tls_key, behind_tls_proxy, public_url or None),
        )
        async with serving(settings):
            # The objects made during start-up are never freed, so exclude them from garbage collection.
            gc.freeze()
            await stop.wait()

    uvloop.run(serve())


def _allow_many_connections() -> None:
    """Raise the limit on open files, whose usual 1,024 is below what the readers of streams may take."""
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < allowed < _OPEN_FILES:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (min(most, _OPEN_FILES) if most > 0 else _OPEN_FILES, most)
        )
