"""Stores a stage's small input, its small output and its first attempt in the stage's own row.

Most stages have nothing else, so a finished step is one row, and its commit writes one page instead of three.

An inline column that has a value overrides the row with the same key in the table of payloads or of attempts. So when
a new value goes to that table, the column is set to the empty string. NULL in a row that is being written means that
the column stays as it is.
"""

from collections.abc import Collection, Iterator
from operator import attrgetter

from pydantic_core import from_json, to_json
from sqlalchemy import Connection

from perdure._shared.enums import AttemptOutcome
from perdure_server.core.changes import AttemptKey, Changes, EndedAttempt
from perdure_server.core.payloads import Payload, PayloadKey
from perdure_server.store import bulk, tables
from perdure_server.store.formats import format_2 as current

# In characters. A stage's row is written again at every change, and SQLite spills a row of over 1,000 bytes to a page
# of its own.
_LONGEST_PAYLOAD = 160
_INPUT, _OUTPUT = Payload.INPUT.value, Payload.OUTPUT.value
_COLUMNS = {_INPUT: "input", _OUTPUT: "output"}
_attempt_state = attrgetter(*current.FIRST_ATTEMPT)

Values = tuple[str | None, str | None, str | None]


class Inliner:
    """Divides a transaction's payloads and attempts between the stages' rows and their own tables."""

    def __init__(self, changes: Changes) -> None:
        self._copies = changes.copies
        # What is left for the tables.
        self.payloads = changes.payloads.copy()
        self.attempts = changes.attempts.copy()

    def take(self, run_id: str, position: int) -> Values:
        """Return the inline columns for a stage whose row is being written."""
        first_attempt = None
        if (attempt := self.attempts.get(key := (run_id, position, 1))) is not None:
            first_attempt = ""
            if attempt.error is None and attempt.complaint is None:
                first_attempt = to_json(_attempt_state(self.attempts.pop(key))).decode()
        return self._take((run_id, position, _INPUT)), self._take((run_id, position, _OUTPUT)), first_attempt

    def _take(self, key: PayloadKey) -> str | None:
        if (text := self.payloads.get(key)) is None:
            return "" if key in self._copies else None
        # A subclass of `str` has hints.
        return self.payloads.pop(key) if type(text) is str and 0 < len(text) <= _LONGEST_PAYLOAD else ""


def payloads(connection: Connection, keys: Collection[PayloadKey]) -> Iterator[tuple[PayloadKey, str]]:
    """Yield those of the payloads that are inline."""
    wanted = {key for key in keys if key[2] in _COLUMNS}
    columns = ("run_id", "position", *_COLUMNS.values())
    for run_id, position, *texts in bulk.select(
        connection, tables.stages, list({key[:2] for key in wanted}), columns=columns
    ):
        for kind, text in zip(_COLUMNS, texts, strict=True):
            if text and (key := (run_id, position, kind)) in wanted:
                yield key, text


def attempts(
    connection: Connection, keys: Collection[AttemptKey]
) -> Iterator[tuple[AttemptKey, EndedAttempt]]:
    """Yield those of the attempts that are inline."""
    stage_keys, columns = [key[:2] for key in keys if key[2] == 1], ("run_id", "position", "first_attempt")
    for run_id, position, text in bulk.select(connection, tables.stages, stage_keys, columns=columns):
        if text:
            yield (run_id, position, 1), to_attempt(run_id, position, text)


def attempt_fields(text: str) -> current.Fields:
    return dict(zip(current.FIRST_ATTEMPT, from_json(text), strict=True))


def to_attempt(run_id: str, position: int, text: str) -> EndedAttempt:
    attempt = EndedAttempt(run_id, position, 1, **attempt_fields(text))
    attempt.outcome = AttemptOutcome(attempt.outcome)
    return attempt
