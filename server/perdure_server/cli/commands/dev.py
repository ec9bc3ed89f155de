"""`perdure dev`, which runs a server, the dashboard and a reloading worker together."""

import asyncio
import logging
import signal
import threading
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from perdure import Unavailable
from perdure._shared.endpoints import DEFAULT_ADDRESS
from perdure_server.cli.options import (
    DEFAULT_DB,
    DEFAULT_HTTP,
    Blobs,
    Db,
    EncryptionKeyFile,
    LeaseSeconds,
    Listen,
    PublicUrl,
)
from perdure_server.cli.process.log_format import log_to_stderr
from perdure_server.cli.process.stop_signals import event_set_by
from perdure_server.cli.render.output import print_lines, table


def dev(
    target: Annotated[
        str | None,
        typer.Argument(metavar="[MODULE:APP]", help="The App to serve, imported from the current folder."),
    ] = None,
    db: Db = DEFAULT_DB,
    listen: Listen = DEFAULT_ADDRESS,
    http: Annotated[
        str,
        typer.Option(envvar="PERDURE_HTTP", metavar="HOST:PORT", help="The dashboard's address, or 'off'."),
    ] = DEFAULT_HTTP,
    public_url: PublicUrl = None,
    lease_seconds: LeaseSeconds = 30,
    blobs: Blobs = None,
    encryption_key_file: EncryptionKeyFile = None,
) -> None:
    """Run a server, the dashboard, and a worker that reloads when you save a Python file."""
    log_to_stderr()
    # Hide the server's start-up lines, since the banner gives the same addresses.
    logging.getLogger("perdure.server").setLevel(logging.WARNING)

    async def develop() -> None:
        stop = event_set_by(signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

        # Imported here, so that the other commands start without the database libraries.
        from perdure_server.server import Protection, Settings, serving

        settings = Settings(
            db,
            listen,
            lease_seconds,
            http=None if http == "off" else http,
            needs_http=True,
            blobs=blobs,
            encryption_key_file=encryption_key_file,
            protection=Protection(public_url=public_url or None),
        )
        async with serving(settings) as addresses:
            # Show the HTTP address as the user wrote it. With port 0, show the address that the server bound instead.
            _print_banner(target, addresses.grpc, addresses.http if http.endswith(":0") else settings.http)
            if target is None:
                await stop.wait()
            else:
                await _reload_until(stop, target, addresses.grpc)

    try:
        uvloop.run(develop())
    except Unavailable as error:
        for flag, address in (("--listen", listen), ("--http", http)):
            if str(error).startswith(f"cannot listen on {address}:"):
                raise Unavailable(f"{error}; choose another with {flag} HOST:PORT") from None
        raise


async def _reload_until(stop: asyncio.Event, target: str, address: str) -> None:
    """Run the reloading worker until `stop` is set.

    This returns only after the worker has exited, so that the server is still up while the worker releases its leases.
    """
    from perdure_server.cli.reload.reloader import run_reloading_worker

    stopping = threading.Event()
    relay = asyncio.create_task(stop.wait())
    relay.add_done_callback(lambda _: stopping.set())
    try:
        await asyncio.to_thread(run_reloading_worker, target, address, Path.cwd(), stopping)
    finally:
        relay.cancel()


def _print_banner(target: str | None, address: str, http: str | None) -> None:
    flag = "" if address == DEFAULT_ADDRESS else f" --address {address}"
    if target is None:
        worker = "none"
        next_step = (
            f"add a worker: run `perdure worker MODULE:APP{flag}`, or `perdure dev MODULE:APP` instead"
        )
    else:
        worker = f"{target}, reloaded when you save a Python file in this folder"
        next_step = f'start a run: `perdure start FILE{flag}`, or `Client("{address}").start(...)` in Python'

    rows = [
        ["Dashboard", "off" if http is None else f"http://{http}"],
        ["Address", address],
        ["Worker", worker],
        ["Next", next_step],
    ]
    print_lines(table(["Perdure", "is running. Ctrl-C stops it."], rows))
