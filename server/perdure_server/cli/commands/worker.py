"""`perdure worker`, which runs an app's handlers until it is told to stop."""

import asyncio
import gc
import os
import threading
from typing import Annotated

import typer

from perdure import PerdureError, Worker
from perdure._shared.endpoints import DEFAULT_ADDRESS
from perdure_server.cli.app_loader import describe_error, load_app
from perdure_server.cli.options import Address, AppTarget, JsonLogs
from perdure_server.cli.process.log_format import log_to_stderr
from perdure_server.cli.supervision import link
from perdure_server.cli.supervision.supervisor import supervise

# The process is forced to exit this long after the drain ends, even if a handler or the lifespan is still running.
_EXIT_SECONDS = 4.5


def worker(
    target: AppTarget,
    address: Address = DEFAULT_ADDRESS,
    queue: Annotated[
        list[str] | None,
        typer.Option(envvar="PERDURE_QUEUES", help="Also take the stages of this queue. It can be repeated."),
    ] = None,
    slots: Annotated[int, typer.Option(envvar="PERDURE_SLOTS", help="How many attempts run at once.")] = 100,
    drain_seconds: Annotated[
        float, typer.Option(envvar="PERDURE_DRAIN_SECONDS", help="How long handlers may go on after SIGTERM.")
    ] = 30,
    worker_id: Annotated[
        str | None, typer.Option(envvar="PERDURE_WORKER_ID", help="The worker's name. By default HOST:PID.")
    ] = None,
    cached_workflows: Annotated[
        int,
        typer.Option(
            envvar="PERDURE_CACHED_WORKFLOWS", help="How many workflows stay in memory between turns."
        ),
    ] = 2_000,
    json_logs: JsonLogs = False,
    processes: Annotated[
        int, typer.Option(envvar="PERDURE_PROCESSES", min=1, help="How many workers to run and supervise.")
    ] = 1,
) -> None:
    """Run an app's handlers. SIGTERM or Ctrl-C drains; a second signal ends the drain."""
    if processes > 1 and not link.current.is_supervised:
        supervise(processes, drain_seconds, json_logs=json_logs)
        return

    app = load_app(target)
    log_to_stderr(as_json=json_logs)
    serving = Worker(
        app,
        address,
        queues=queue or (),
        slots=slots,
        drain_seconds=drain_seconds,
        worker_id=link.current.worker_id(worker_id),
        cached_workflows=cached_workflows,
    )
    # The first signal drains for `drain_seconds`. Any later signal ends the drain at once.
    drain_times = iter([drain_seconds])

    def stop() -> None:
        drain_time = next(drain_times, 0)
        serving.stop(drain_time)
        forced_exit = threading.Timer(drain_time + _EXIT_SECONDS, os._exit, [0])
        forced_exit.daemon = True
        forced_exit.start()

    link.current.on_stop(stop)
    # The imported modules are never freed, so exclude them from garbage collection, and collect less often.
    gc.freeze()
    gc.set_threshold(5_000)
    try:
        asyncio.run(link.current.serve(serving))
    except PerdureError:
        raise
    except Exception as error:
        raise PerdureError(f"the app's lifespan failed: {describe_error(error)}") from None
