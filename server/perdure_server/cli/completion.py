"""Tab completion for the shell. It must be fast, and must print no error when the server is unreachable."""

import re
from collections.abc import Callable, Iterable

import typer

from perdure import Client, PerdureError, RunStatus

_TIMEOUT_SECONDS = 0.4
_NEWEST_RUNS = 50
# A key can be any text, and a shell may expand a completion such as $(...). Offer only plain words.
_SHELL_SAFE = re.compile(r"\w[\w.-]*", re.ASCII)


def runs(ctx: typer.Context, incomplete: str) -> list[str]:
    """Among the ids, keys and idempotency keys of the newest runs, return those that start with `incomplete`."""
    try:
        with Client(ctx.params.get("address"), timeout=_TIMEOUT_SECONDS) as client:
            newest = client.runs(limit=_NEWEST_RUNS)
    except PerdureError:
        return []

    names = dict.fromkeys(name for run in newest for name in (run.key, run.idempotency_key, run.id) if name)
    return [name for name in names if name.startswith(incomplete) and _SHELL_SAFE.fullmatch(name)]


def _completer_of(words: Iterable[str]) -> Callable[[str], list[str]]:
    choices = list(words)

    def complete(incomplete: str) -> list[str]:
        cased = choices if incomplete.isupper() else map(str.lower, choices)
        return [word for word in cased if word.startswith(incomplete)]

    return complete


statuses = _completer_of([*(status.value for status in RunStatus), "OPEN"])
levels = _completer_of(["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"])
