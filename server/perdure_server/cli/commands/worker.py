"""`perdure worker`"""

import asyncio
import importlib
import os
import sys
import threading
import traceback
from typing import Annotated

import typer

from perdure import App, InvalidRequest, PerdureError, Worker
from perdure._shared.endpoints import DEFAULT_ADDRESS
from perdure._shared.extras import missing_extra
from perdure_server.cli.options import Address, JsonLogs
from perdure_server.cli.process.log_format import log_to_stderr
from perdure_server.cli.process.stop_signals import on_stop_signal

Target = Annotated[str, typer.Argument(metavar="MODULE:APP", help="The App, found from the current folder.")]

# How long after the drain the process ends, whatever a handler or a lifespan is still doing.
_EXIT_SECONDS = 4.5

# By the module that each brings: the extra, and what needs it.
_EXTRAS = {"opentelemetry": ("otel", "Tracing"), "pydantic_ai": ("agents", "An agent")}


def worker(
    target: Target,
    address: Address = DEFAULT_ADDRESS,
    slots: Annotated[int, typer.Option(envvar="PERDURE_SLOTS", help="How many attempts run at once.")] = 100,
    drain_seconds: Annotated[
        float, typer.Option(envvar="PERDURE_DRAIN_SECONDS", help="How long handlers may go on after SIGTERM.")
    ] = 30,
    worker_id: Annotated[
        str | None, typer.Option(envvar="PERDURE_WORKER_ID", help="The name in views. By default HOST:PID.")
    ] = None,
    cached_workflows: Annotated[
        int,
        typer.Option(
            envvar="PERDURE_CACHED_WORKFLOWS", help="How many workflows stay in memory between turns."
        ),
    ] = 2_000,
    json_logs: JsonLogs = False,
) -> None:
    """Run an app's handlers. SIGTERM or Ctrl-C drains; a second one cuts the drain short."""
    app = load_app(target)
    log_to_stderr(as_json=json_logs)
    serving = Worker(
        app,
        address,
        slots=slots,
        drain_seconds=drain_seconds,
        worker_id=worker_id,
        cached_workflows=cached_workflows,
    )
    graces = iter([drain_seconds])

    def stop() -> None:
        grace = next(graces, 0)
        serving.stop(grace)
        last_resort = threading.Timer(grace + _EXIT_SECONDS, os._exit, [0])
        last_resort.daemon = True
        last_resort.start()

    on_stop_signal(stop)
    try:
        asyncio.run(serving.run())
    except PerdureError:
        raise
    except Exception as error:
        raise PerdureError(f"the app's lifespan failed: {_explain(error)}") from None


def load_app(target: str) -> App:
    module_name, _, attribute = target.partition(":")
    module_name = module_name.removesuffix(".py").removeprefix("./").replace("/", ".")
    attribute = attribute or "app"

    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise InvalidRequest(f"cannot import {module_name!r}: {_explain(error)}") from None

    app = getattr(module, attribute, None)
    if not isinstance(app, App):
        apps = [name for name, value in vars(module).items() if isinstance(value, App)]
        hint = f"; did you mean {module_name}:{apps[0]}?" if apps else ""
        raise InvalidRequest(f"module {module_name!r} has no perdure.App named {attribute!r}{hint}")
    return app


def _explain(error: Exception) -> str:
    """The error, and the last line of the user's code that it came through."""
    reason = f"{type(error).__name__}: {error}"
    own = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if _is_users(frame.filename)]
    if own:
        reason += f" ({own[-1].filename}, line {own[-1].lineno})"
    if isinstance(error, ModuleNotFoundError) and error.name in _EXTRAS:
        reason += f". {missing_extra(*_EXTRAS[error.name])}"
    return reason


def _is_users(filename: str) -> bool:
    return filename.startswith(os.getcwd()) and "site-packages" not in filename
