"""The exit codes of commands, and how an error is reported to the user."""

import os
import sys
from enum import IntEnum
from typing import Any

import typer
from typer.core import TyperGroup

from perdure import PerdureError
from perdure_server.cli.render.output import escaped


class ExitCode(IntEnum):
    OK = 0
    ERROR = 1
    # Typer exits with 2 for wrong usage. The next three codes are used by `show --exit-status`.
    RUN_FAILED = 3
    RUN_CANCELLED = 4
    RUN_OPEN = 5
    # These are the codes that a shell reports for a process that SIGINT or SIGPIPE killed.
    INTERRUPTED = 130
    PIPE_CLOSED = 141


class ErrorReportingGroup(TyperGroup):
    """A command group that reports a `PerdureError` as a short message and exit code 1, with no traceback."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except PerdureError as error:
            typer.echo(f"perdure: {escaped(str(error))}", err=True)
            for line in error.lines if isinstance(error, ErrorWithDetails) else ():
                typer.echo(f"  {escaped(line)}", err=True)
            raise typer.Exit(ExitCode.ERROR) from None
        except BrokenPipeError:
            # Python flushes stdout again at exit, which would fail on the closed pipe and print a warning.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise typer.Exit(ExitCode.PIPE_CLOSED) from None


class ErrorWithDetails(PerdureError):
    """An error that has extra `lines`, which are printed indented under its message."""

    def __init__(self, message: str, lines: list[str]) -> None:
        super().__init__(message)
        self.lines = lines
