"""How a command ends: its exit code, and what it says of an error."""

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
    # Typer gives 2 for wrong usage. The next three are for `show --exit-status`.
    RUN_FAILED = 3
    RUN_CANCELLED = 4
    RUN_OPEN = 5
    # As a shell reports SIGINT and SIGPIPE.
    INTERRUPTED = 130
    PIPE_CLOSED = 141


class ErrorReportingGroup(TyperGroup):
    """Ends any command under it without a traceback, on an error that is the user's to mend."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except PerdureError as error:
            typer.echo(f"perdure: {escaped(str(error))}", err=True)
            for line in error.lines if isinstance(error, ErrorWithDetails) else ():
                typer.echo(f"  {escaped(line)}", err=True)
            raise typer.Exit(ExitCode.ERROR) from None
        except BrokenPipeError:
            # Python flushes once more as it exits, and would complain of the same pipe.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise typer.Exit(ExitCode.PIPE_CLOSED) from None


class ErrorWithDetails(PerdureError):
    """An error with a list that is printed under it."""

    def __init__(self, message: str, lines: list[str]) -> None:
        super().__init__(message)
        self.lines = lines
