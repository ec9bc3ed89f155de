"""Tells how an action on many runs is going on standard error, and what came of it on standard output."""

import sys
import time
from collections import Counter

import typer
from rich.console import Console

from perdure_server.cli.bulk.actions import Action
from perdure_server.cli.bulk.outcomes import Outcome
from perdure_server.cli.render.output import escaped, print_json
from perdure_server.wording import counted

_SECONDS_BETWEEN_LINES = 5
_ERASE_LINE = "\r\x1b[K"
# The outcomes whose runs are listed, with the words that describe them.
_LISTED = {
    Outcome.UNNEEDED: "no longer needed it",
    Outcome.REFUSED: "refused",
    Outcome.UNKNOWN: "got no answer",
}


class Report:
    def __init__(self, action: Action, total: int, *, as_json: bool) -> None:
        self._action, self._total, self._as_json = action, total, as_json
        self._counts: Counter[Outcome] = Counter()
        self._reasons: dict[Outcome, list[dict[str, str]]] = {outcome: [] for outcome in _LISTED}
        self._redraws = sys.stderr.isatty() and Console(stderr=True).is_interactive
        self._last_line_at = time.monotonic()

    @property
    def has_failures(self) -> bool:
        return bool(self._counts[Outcome.REFUSED] or self._counts[Outcome.UNKNOWN])

    def add(self, run_id: str, outcome: Outcome, reason: str) -> None:
        self._counts[outcome] += 1
        if outcome in _LISTED and self._as_json:
            self._reasons[outcome].append({"id": run_id, "reason": reason})
        elif outcome in _LISTED:
            self.say(f"{run_id} {_LISTED[outcome]}: {reason}")

    def say(self, line: str) -> None:
        self._redraw("")
        typer.echo(escaped(line), err=True)

    def show_progress(self) -> None:
        line = f"{self._counts.total():,} of {counted(self._total, 'run')} so far"
        if self._redraws:
            self._redraw(line)
        elif time.monotonic() - self._last_line_at >= _SECONDS_BETWEEN_LINES:
            self._last_line_at = time.monotonic()
            self.say(line)

    def _redraw(self, line: str) -> None:
        if self._redraws:
            typer.echo(_ERASE_LINE + line, err=True, nl=False)

    def print_result(self) -> None:
        self._redraw("")
        cancelling = self._counts[Outcome.CANCELLING]
        done, untried = self._counts[Outcome.DONE] + cancelling, self._total - self._counts.total()
        if self._as_json:
            print_json({"matched": self._total, "done": done, "not_tried": untried, **self._reasons})
            return

        sentences = [f"{self._action.past_tense} {done:,} of {counted(self._total, 'run')}."]
        if cancelling:
            sentences.append(f"{cancelling:,} may compensate first, which --force would skip.")
        sentences += [
            f"{self._counts[each]:,} {words}." for each, words in _LISTED.items() if self._counts[each]
        ]
        if untried:
            sentences.append(f"{untried:,} {'was' if untried == 1 else 'were'} not tried.")
        typer.echo(" ".join(sentences))
