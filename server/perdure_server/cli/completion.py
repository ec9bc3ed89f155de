"""What the shell offers on Tab. It must answer at once, and say nothing when it can't."""

import re
from collections.abc import Callable, Iterable

import typer

from perdure import Client, PerdureError, RunStatus

_SECONDS = 0.4
_NEWEST_RUNS = 50
# A key is a user's text, and a shell may expand what it is offered.
_HARMLESS = re.compile(r"\w[\w.-]*", re.ASCII)


def runs(ctx: typer.Context, incomplete: str) -> list[str]:
    """The ids and keys of the newest runs."""
    try:
        with Client(ctx.params.get("address"), timeout=_SECONDS) as client:
            newest = client.runs(limit=_NEWEST_RUNS)
    except PerdureError:
        return []

    names = (name for run in newest for name in (run.idempotency_key, run.id) if name)
    return [name for name in names if name.startswith(incomplete) and _HARMLESS.fullmatch(name)]


def _among(words: Iterable[str]) -> Callable[[str], list[str]]:
    choices = list(words)

    def complete(incomplete: str) -> list[str]:
        cased = choices if incomplete.isupper() else map(str.lower, choices)
        return [word for word in cased if word.startswith(incomplete)]

    return complete


statuses = _among(status.value for status in RunStatus)
levels = _among(["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"])
