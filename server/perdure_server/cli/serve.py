"""`perdure server`"""

import asyncio
import gc
import signal
from typing import Annotated

import typer
import uvloop

from perdure_server.cli.options import DEFAULT_ADDRESS
from perdure_server.cli.output import log_to_stderr


def server(
    db: Annotated[
        str, typer.Option(envvar="PERDURE_DB", metavar="URL", help="sqlite:///FILE or postgresql://...")
    ] = "sqlite:///perdure.db",
    listen: Annotated[
        str, typer.Option(envvar="PERDURE_LISTEN", metavar="HOST:PORT", help="A loopback address for gRPC.")
    ] = DEFAULT_ADDRESS,
    lease_seconds: Annotated[
        float, typer.Option(envvar="PERDURE_LEASE_SECONDS", help="How long a silent worker keeps a stage.")
    ] = 30,
) -> None:
    """Store and schedule runs, until SIGTERM or Ctrl-C."""
    log_to_stderr()
    uvloop.run(_serve(db, listen, lease_seconds))


async def _serve(db: str, listen: str, lease_seconds: float) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    # Imported here, so that the other commands start without the database libraries.
    from perdure_server.server import serving

    async with serving(db, listen, lease_seconds):
        # What is loaded by now lives for ever, so the collector need not keep going through it.
        gc.freeze()
        gc.set_threshold(20_000)
        await stop.wait()
