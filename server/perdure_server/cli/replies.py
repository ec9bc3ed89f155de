"""What the commands that wait for a reply share: their options, and what they say when no reply comes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from perdure import Failure, PerdureError
from perdure_server.cli.errors import ErrorWithDetails, ExitCode
from perdure_server.cli.render.output import escaped

DEFAULT_REPLY_TIMEOUT = "30s"
ReplyTimeout = Annotated[
    str, typer.Option(metavar="TIME", help="How long to wait for the reply. The call goes on after that.")
]


@contextmanager
def awaiting_reply(hint: str) -> Iterator[None]:
    """Report a refusal with its code. After a timeout or Ctrl-C, print `hint`, which says how to get the reply."""
    try:
        yield
    except Failure as refusal:
        raise PerdureError(f"the call was refused with {refusal.code}: {refusal.message}") from None
    except TimeoutError as error:
        raise ErrorWithDetails(str(error), [hint]) from None
    except KeyboardInterrupt:
        typer.echo(escaped(hint), err=True)
        raise typer.Exit(ExitCode.INTERRUPTED) from None
