"""Replaces a run's secrets with a placeholder wherever they appear in text or JSON.

Masking happens when a view reads, and not when a worker writes, so it also covers text that was stored before a
value became a secret. secret_forms.py lists the ways to write each secret, decoding.py undoes escaping in the
text, and secret_search.py finds the matches. A masker's memory is bounded: if a run has too many secrets, all
of its text is withheld instead.
"""

import json
import re
import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from io import StringIO
from itertools import chain, compress, islice
from threading import Lock

from sqlalchemy import Connection

from perdure._shared.errors import Conflict
from perdure._shared.limits import MIB, NUMBER_PLACEHOLDERS
from perdure._shared.validation import JSON_STRING
from perdure.v1 import run_pb2
from perdure_server.masking.decoding import decodings
from perdure_server.masking.secret_forms import (
    JsonNumber,
    base64_forms,
    number_forms,
    secret_values,
    short_base64_forms,
    stands_alone,
    string_forms,
)
from perdure_server.masking.secret_search import SHORTEST_SECRET, SecretSearch
from perdure_server.masking.short_base64 import ShortForm
from perdure_server.store.queries import masks

REDACTED = "[REDACTED]"
REDACTED_JSON = json.dumps(REDACTED)
WITHHELD = "[REDACTED: the run has too many secrets to mask]"


# When estimating the cost of building a masker, each secret counts as this many bytes longer than it is.
_BYTES_PER_SECRET = 200
# A masker whose secrets cost at least this much to prepare is cached, and shared among views.
_SHARED_FROM_BYTES = 20_000
_shared_masker_lock = Lock()
# The most memory that one masker may take, and the overhead of its tables for each form of a secret.
_MOST_BYTES, _BYTES_PER_FORM = 48 * MIB, 600
_MOST_MATCHES = 10_000

_STRING_OR_NUMBER = re.compile(rf"{JSON_STRING}|-?[0-9][0-9.eE+-]*")
_ESCAPE_LENGTH = 12
_CUT_ESCAPE = re.compile(r"(?:%[0-9a-fA-F]?|&#?\w{0,8}|\\(?:[uxU][0-9a-fA-F]{0,7})?)\Z")


class _TooManySecrets(Exception):
    """The masker would take more memory than `_MOST_BYTES`."""


class Masker:
    def __init__(self, secrets_json: Sequence[str], *, numbered: bool = False) -> None:
        """Prepare to mask every string and number in these JSON secrets.

        With `numbered`, different secrets get different placeholders, and a number in JSON stays a number, so
        that a masked history can be replayed.
        """
        self._numbered = numbered
        self.has_secrets = bool(secrets_json)
        # Each of these three maps a form of a secret (one way to write it) to the secret's number, counted from 1.
        self._strings: dict[str, int] = {}
        self._numbers: dict[str, int] = {}
        self._short_forms: dict[str, list[tuple[ShortForm, int]]] = {}
        self._bytes_left = _MOST_BYTES

        # For each string or number, in the order in which they are numbered, the first secret that contains it.
        self._secrets: dict[tuple[type, str], str] = {}
        for text in secrets_json:
            for value in secret_values(text):
                if (type(value), value) not in self._secrets:
                    self._secrets[type(value), value] = text
                    self._add(value, len(self._secrets))

        self._has_whitespace = any(" " in form for form in self._strings)
        forms = self._strings.keys() | self._numbers.keys() | self._short_forms.keys()
        self._search = SecretSearch(forms) if forms else None

    def _add(self, value: str, index: int) -> None:
        for form, short in short_base64_forms(value):
            self._short_forms.setdefault(form, []).append((short, index))
            self._charge_memory(form)
        if isinstance(value, JsonNumber):
            for form in number_forms(value):
                self._put(self._numbers, form, index)
            for form in base64_forms(value):
                if form not in self._strings:
                    self._put(self._strings, form, index)
        else:
            for form in string_forms(value):
                if form == value or (len(form) >= SHORTEST_SECRET and form not in self._strings):
                    self._put(self._strings, form, index)

    def _put(self, forms: dict[str, int], form: str, index: int) -> None:
        if form not in forms:
            self._charge_memory(form)
        forms[form] = index

    def _charge_memory(self, form: str) -> None:
        # Count the form twice, since `SecretSearch` also keeps it reversed.
        self._bytes_left -= 2 * sys.getsizeof(form) + _BYTES_PER_FORM
        if self._bytes_left < 0:
            raise _TooManySecrets

    @classmethod
    def of_run(cls, connection: Connection, run_id: str, *, numbered: bool = False) -> "Masker":
        """Return a masker for all the secrets that the run has ever had."""
        secrets_json = masks.secrets_of(connection, run_id)
        masker = None if secrets_json is None else _masker_of(secrets_json, numbered)
        if masker is None and numbered:
            raise Conflict(
                "the run has had too many secrets to mask its history; ask for the unmasked history"
            )
        return masker or _RedactEverything()

    def text(self, text: str) -> str:
        if self._search is None:
            return text
        placeholders = (
            (start, end, f"[REDACTED-{index}]" if self._numbered else REDACTED)
            for start, end, index in self._spans(text)
        )
        return replaced(text, placeholders)

    def json(self, text: str) -> str:
        """Mask a JSON text. The result is valid JSON, and every token without a secret is left exactly as it was."""
        if self._search is None:
            return text
        changed_tokens = (
            (*found.span(), masked)
            for found in _STRING_OR_NUMBER.finditer(text)
            if (masked := self._mask_json_token(found[0])) != found[0]
        )
        return replaced(text, changed_tokens)

    def error(self, stored: bytes | None) -> run_pb2.Error | None:
        if stored is None:
            return None

        error = run_pb2.Error.FromString(stored)
        error.code = self.text(error.code)
        error.message = self.text(error.message)
        error.traceback = self.text(error.traceback)
        error.details_json = self.json(error.details_json)
        return error

    def labels(self, labels: Iterable[tuple[str, str]]) -> dict[str, str]:
        return {key: self.text(value) for key, value in labels}

    @property
    def reach(self) -> int:
        """How many characters a secret can span in a text, with room for some escapes."""
        return 2 * self._search.longest + _ESCAPE_LENGTH if self._search else 0

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        """Yield the start and the end of each secret in the text, in order of start. They may overlap."""
        return ((start, end) for start, end, _ in self._spans(text))

    def matching_secrets(self, texts: Iterable[str]) -> Iterator[str]:
        """Yield a secret's JSON for each match in the texts."""
        by_number = list(self._secrets.values())
        return (by_number[index - 1] for text in texts for *_, index in self._matches(text))

    def unfinished_from(self, text: str) -> int:
        """Return where a secret would begin if more text were to complete it, or else the length of the text."""
        starts = [len(text)]
        for each in {text, _CUT_ESCAPE.sub("", text)}:
            for decoded in decodings(each, collapse_whitespace=self._has_whitespace):
                if self._search and (start := self._search.unfinished_from(decoded.text)) is not None:
                    starts.append(decoded.original_span(start, len(decoded.text))[0])
        return min(starts)

    def _mask_json_token(self, token: str) -> str:
        if self._numbered and not token.startswith('"') and (span := next(self._spans(token), None)):
            placeholder = NUMBER_PLACEHOLDERS[span[2] % len(NUMBER_PLACEHOLDERS)]
            return str(placeholder if token.lstrip("-").isdigit() else float(placeholder))

        plain = json.loads(token) if "\\" in token else token.strip('"')
        masked = self.text(plain)
        return token if masked == plain else as_json(masked)

    def _spans(self, text: str) -> Iterator[tuple[int, int, int]]:
        """Yield the start, end and secret's number of the longest match at each position, from left to right."""
        matches = self._matches(text)
        if (first := next(matches, None)) is None:
            return

        # A text can have several matches for each character, which would take a hundred times the memory as tuples.
        ends = array("i", [0]) * len(text)
        indexes = ends[:]
        for start, end, index in chain([first], matches):
            if end > ends[start]:
                ends[start], indexes[start] = end, index
        for start in compress(range(len(text)), ends):
            yield start, ends[start], indexes[start]

    def _matches(self, text: str) -> Iterator[tuple[int, int, int]]:
        """Yield the start, end and secret's number of every match in the text, in no particular order."""
        if self._search is None or len(text) < SHORTEST_SECRET:
            return

        for decoded in decodings(text, collapse_whitespace=self._has_whitespace):
            for start, end, form in self._search.spans(decoded.text):
                if form in self._strings:
                    yield (*decoded.original_span(start, end), self._strings[form])
                elif form in self._numbers and stands_alone(decoded.text, start, end):
                    yield (*decoded.original_span(start, end), self._numbers[form])
                for short, index in self._short_forms.get(form, ()):
                    if span := short.span(decoded.text, start, end):
                        yield (*decoded.original_span(*span), index)


class _RedactEverything(Masker):
    """Replaces a masker that would take too much memory. It hides every text long enough to contain a secret."""

    def __init__(self) -> None:
        super().__init__([])
        self.has_secrets = True

    def text(self, text: str) -> str:
        return text if len(text) < SHORTEST_SECRET else WITHHELD

    def json(self, text: str) -> str:
        return text if len(text) < SHORTEST_SECRET else json.dumps(WITHHELD)

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        yield 0, len(text)


def secrets_in(secrets_json: Sequence[str], texts: Iterable[str]) -> set[str]:
    """Return the secrets that a view would mask in these texts, or all of them if finding out would take long."""
    try:
        masker = Masker(secrets_json)
    except _TooManySecrets:
        return set(secrets_json)
    found = list(islice(masker.matching_secrets(_with_strings_decoded(texts)), _MOST_MATCHES))
    return set(found if len(found) < _MOST_MATCHES else secrets_json)


def _with_strings_decoded(texts: Iterable[str]) -> Iterator[str]:
    """Yield each text, and its JSON strings that have escapes, which `Masker.json` decodes before it searches."""
    for text in texts:
        yield text
        for found in _STRING_OR_NUMBER.finditer(text) if "\\" in text else ():
            # The text may be a name, and not JSON.
            with suppress(ValueError):
                if "\\" in found[0]:
                    yield json.loads(found[0])


def _masker_of(secrets_json: Sequence[str], numbered: bool) -> Masker | None:
    """Return a masker, or None if there are too many secrets.

    A masker of many secrets is slow to build and large, so such maskers are cached and built one at a time.
    """
    if sum(map(len, secrets_json)) + _BYTES_PER_SECRET * len(secrets_json) < _SHARED_FROM_BYTES:
        return Masker(secrets_json, numbered=numbered)
    with _shared_masker_lock:
        return _shared_masker(tuple(secrets_json), numbered)


@lru_cache(maxsize=2)
def _shared_masker(secrets_json: tuple[str, ...], numbered: bool) -> Masker | None:
    try:
        return Masker(secrets_json, numbered=numbered)
    except _TooManySecrets:
        return None


def replaced(text: str, replacements: Iterable[tuple[int, int, str]]) -> str:
    """Return the text with the replacements made. Each is a start, an end and a new text, in order of start.

    If a replacement overlaps the previous one, its span is removed too, but its new text is not inserted.
    """
    result, shown_from = StringIO(), 0
    for start, end, new in replacements:
        if start >= shown_from:
            result.write(text[shown_from:start] + new)
        shown_from = max(shown_from, end)
    return result.getvalue() + text[shown_from:] if shown_from else text


def as_json(text: str) -> str:
    """Encode a string as JSON, keeping non-ASCII characters. Lone surrogates are escaped, since UTF-8 has none."""
    return json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace").decode()
