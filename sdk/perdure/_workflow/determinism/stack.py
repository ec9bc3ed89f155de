"""Reads the stack of a watched call, to tell whether the call is exempt and which line of the user's code led to it."""

import gc
import sys
from collections.abc import Iterator
from functools import cache
from types import FrameType

from perdure._util import callables

# Whatever these modules do is exempt, and so is the code that they call, such as a log handler or a module's body.
# A module that wraps the user's functions, as a decorator does, must not be listed here.
_EXEMPT = [
    # Diagnostics.
    "logging warnings _py_warnings traceback linecache inspect",
    "structlog loguru._handler rich.console opentelemetry.sdk sentry_sdk.client sentry_sdk.scope",
    # Code and constant data that are loaded on first use.
    "importlib _frozen_importlib _frozen_importlib_external zoneinfo _strptime mimetypes gettext sysconfig",
    "pydantic.plugin._loader pytz dateutil.tz babel.core babel.localedata",
    # Debuggers and coverage.
    "bdb pdb debugpy pydevd _pydev_bundle _pydevd_bundle _pydevd_sys_monitoring",
    "coverage.control coverage.collector coverage.pytracer coverage.sysmon",
    # Payloads that Perdure converts.
    "perdure._payloads.codec perdure._payloads",
]
# These packages may read the clock and draw random numbers for themselves. The code that they call is checked.
_TELEMETRY = {"perdure", "opentelemetry", "prometheus_client", "sentry_sdk", "ddtrace", "logfire", "loguru"}
# Any call that these functions make, directly or not, is exempt. dateutil reads the clock whether or not it
# needs to, so `interception` checks the parsed text instead. Finalizers run at any time, and belong to other code.
_EXEMPT_FUNCTIONS = {
    "dateutil.parser._parser.parser.parse",
    "dateutil.parser._parser.parserinfo.__init__",
    "weakref.finalize.__call__",
}
# These packages only fetch the time or a random value for their caller, so they do not count as libraries.
_FETCHERS = {"uuid", "random", "secrets", "datetime", "pydantic"}
_THIS_PACKAGE = "perdure._workflow.determinism."
_LOOP = "perdure._workflow.event_loop.loop"


def callers(frame: FrameType | None, entry: FrameType | None) -> Iterator[FrameType]:
    """Yield the frames from `frame` outwards, up to `entry`, which runs the workflow. Skip this package's frames."""
    while frame is not None and frame is not entry:
        if not _module(frame).startswith(_THIS_PACKAGE):
            yield frame
        frame = frame.f_back


def is_exempt(frames: Iterator[FrameType], *, is_effect: bool) -> bool:
    is_nearest = True
    for frame in frames:
        module = _module(frame)
        if _is_exempt_module(module) or _is_exempt_function(frame) or _is_printing(frame):
            return True

        package = module.partition(".")[0]
        if is_nearest and package not in sys.stdlib_module_names:
            is_nearest = False
            # `_TELEMETRY` includes Perdure, but its event loop is not exempt: that runs the user's callbacks.
            if package in _TELEMETRY and module != _LOOP and not is_effect:
                return True
    return False


def is_in_collector_callback(frames: list[FrameType]) -> bool:
    """Return whether any frame runs one of `gc.callbacks`.

    Another callback, such as a profiler's, may run before the guard's own has suspended the checks.
    """
    codes = {getattr(callables.innermost(each), "__code__", None) for each in gc.callbacks.copy()}
    return any(frame.f_code in codes for frame in frames)


def own_frames(frames: list[FrameType], workflow_module: str) -> list[FrameType]:
    """Return the frames of the user's own code: the workflow's package, and code outside Python and its packages."""
    own_package = workflow_module.partition(".")[0]
    own = [
        frame
        for frame in frames
        if _package(frame) == own_package or not (_package(frame) == "perdure" or _is_installed(frame))
    ]
    # A dataclass's `__init__` is generated, and has no line to show.
    return [frame for frame in own if not frame.f_code.co_filename.startswith("<")] or own


def packages(frames: list[FrameType]) -> set[str]:
    return set(map(_package, frames))


def has_library(frames: list[FrameType]) -> bool:
    """Return whether any of these frames does more than fetch the time or a random value for its caller."""
    return any(
        _package(each) not in _FETCHERS and not each.f_code.co_filename.startswith("<string")
        for each in frames
    )


def only_reads_environment(frames: list[FrameType]) -> bool:
    """Whether these are just the frames of `os.getenv`, and of the methods that `os.environ` has as a mapping."""
    return all(_module(frame) in ("os", "collections.abc", "_collections_abc") for frame in frames)


def function_name(frame: FrameType) -> str:
    return f"{_module(frame)}.{frame.f_code.co_qualname}"


def place(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}"


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]


@cache
def _is_exempt_module(module: str) -> bool:
    return any(module == name or module.startswith(f"{name}.") for line in _EXEMPT for name in line.split())


def _is_installed(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    return _package(frame) in sys.stdlib_module_names or "site-packages" in path or "dist-packages" in path


def _is_exempt_function(frame: FrameType) -> bool:
    return frame.f_code.co_name == "__del__" or function_name(frame) in _EXEMPT_FUNCTIONS


def _is_printing(frame: FrameType) -> bool:
    """Whether this is a method of an object that has replaced `sys.stdout` or `sys.stderr`."""
    if frame.f_code.co_name not in ("write", "flush"):
        return False
    stream = frame.f_locals.get("self")
    return stream is sys.stdout or stream is sys.stderr
