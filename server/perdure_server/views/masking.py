"""Replaces a run's secrets wherever they appear. It is done on reading, so it covers older text too."""

import json
import re
import sys
from array import array
from base64 import b64encode, urlsafe_b64encode
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from io import StringIO
from itertools import chain, compress
from threading import Lock
from urllib.parse import unquote

from sqlalchemy import Connection

from perdure._errors import Conflict
from perdure._limits import JSON_STRING, MIB, NUMBER_PLACEHOLDERS
from perdure.v1 import run_pb2
from perdure_server.store import masks
from perdure_server.views.decoding import readings
from perdure_server.views.secret_search import SHORTEST, Search
from perdure_server.views.short_base64 import ShortForm

REDACTED = "[REDACTED]"
REDACTED_JSON = json.dumps(REDACTED)
WITHHELD = "[REDACTED: the run has too many secrets to mask]"

# Below these lengths, a line of a secret or its base64 could as well be ordinary text. See `ShortForm`.
_SHORTEST_LINE = 16
_SHORTEST_BASE64 = 8
# A shorter number turns up by chance among the letters and digits of ids.
_SHORTEST_NUMBER_IN_A_WORD = 8

# The work for any secret is about that for this many more bytes of one.
_BYTES_PER_SECRET = 200
_SHARED_FROM_BYTES = 20_000
_sharing = Lock()
# The most memory that one masker may take, and what its tables take for each form of a secret.
_MOST_BYTES, _BYTES_PER_FORM = 48 * MIB, 600

_STRING_OR_NUMBER = re.compile(rf"{JSON_STRING}|-?[0-9][0-9.eE+-]*")
_NUMBER_BEGINS = re.compile(r"(?<![0-9])(?<![0-9]\.)")
# Zeros after the point leave the number as it is. A month and a day after it make it a year.
_NUMBER_ENDS = re.compile(r"(?![0-9]|\.0*[1-9]|-[01][0-9]-[0-3][0-9])")
_URL_PASSWORD = re.compile(r"[\w+.-]+://[^:/@]*:([^/]+)@")


class Number(str):
    """A JSON number, kept as its text, since converting a huge one is slow."""


class _TooManySecrets(Exception):
    """The masker would take more memory than one may."""


class Masker:
    def __init__(self, secrets_json: Sequence[str], *, numbered: bool = False) -> None:
        """With `numbered`, the masked text can be replayed.

        Different secrets then get different placeholders, and a number in JSON stays a number.
        """
        self._numbered = numbered
        self.has_secrets = bool(secrets_json)
        # Each way of writing a secret, with the index of that secret.
        self._strings: dict[str, int] = {}
        self._numbers: dict[str, int] = {}
        self._short_forms: dict[str, list[tuple[ShortForm, int]]] = {}
        self._bytes_left = _MOST_BYTES

        seen: set[tuple[type, str]] = set()
        for value in (each for text in secrets_json for each in _values(text)):
            if (type(value), value) not in seen:
                seen.add((type(value), value))
                self._add(value, len(seen))

        self._has_gaps = any(" " in form for form in self._strings)
        forms = self._strings.keys() | self._numbers.keys() | self._short_forms.keys()
        self._search = Search(forms) if forms else None

    def _add(self, value: str, index: int) -> None:
        for form, short in _short_base64_forms(value):
            self._short_forms.setdefault(form, []).append((short, index))
            self._count(form)
        if isinstance(value, Number):
            for form in _number_forms(value):
                self._put(self._numbers, form, index)
            for form in _base64_forms(value):
                if form not in self._strings:
                    self._put(self._strings, form, index)
        else:
            for form in _string_forms(value):
                if form == value or (len(form) >= SHORTEST and form not in self._strings):
                    self._put(self._strings, form, index)

    def _put(self, forms: dict[str, int], form: str, index: int) -> None:
        if form not in forms:
            self._count(form)
        forms[form] = index

    def _count(self, form: str) -> None:
        # The search keeps each form backwards too.
        self._bytes_left -= 2 * sys.getsizeof(form) + _BYTES_PER_FORM
        if self._bytes_left < 0:
            raise _TooManySecrets

    @classmethod
    def of_run(cls, connection: Connection, run_id: str, *, numbered: bool = False) -> "Masker":
        secrets_json = masks.secrets_of(connection, run_id)
        masker = None if secrets_json is None else _masker_of(secrets_json, numbered)
        if masker is None and numbered:
            raise Conflict(
                "the run has had too many secrets to mask its history; ask for the unmasked history"
            )
        return masker or _Withholder()

    def text(self, text: str) -> str:
        if self._search is None:
            return text
        placeholders = (
            (start, end, f"[REDACTED-{index}]" if self._numbered else REDACTED)
            for start, end, index in self._spans(text)
        )
        return _replaced(text, placeholders)

    def json(self, text: str) -> str:
        """Still valid JSON, and untouched wherever no secret is."""
        if self._search is None:
            return text
        changed_tokens = (
            (*found.span(), masked)
            for found in _STRING_OR_NUMBER.finditer(text)
            if (masked := self._token(found[0])) != found[0]
        )
        return _replaced(text, changed_tokens)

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

    def _token(self, token: str) -> str:
        if self._numbered and not token.startswith('"') and (span := next(self._spans(token), None)):
            placeholder = NUMBER_PLACEHOLDERS[span[2] % len(NUMBER_PLACEHOLDERS)]
            return str(placeholder if token.lstrip("-").isdigit() else float(placeholder))

        plain = json.loads(token) if "\\" in token else token.strip('"')
        masked = self.text(plain)
        return token if masked == plain else _as_json(masked)

    def _spans(self, text: str) -> Iterator[tuple[int, int, int]]:
        """The start, end and index of the longest secret that starts at each place, from the left."""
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
        """The start, end and index of each secret in the text, in no order."""
        if self._search is None or len(text) < SHORTEST:
            return

        for reading in readings(text, closing_gaps=self._has_gaps):
            for start, end, form in self._search.spans(reading.text):
                if form in self._strings:
                    yield (*reading.original_span(start, end), self._strings[form])
                elif form in self._numbers and _stands_alone(reading.text, start, end):
                    yield (*reading.original_span(start, end), self._numbers[form])
                for short, index in self._short_forms.get(form, ()):
                    if span := short.span(reading.text, start, end):
                        yield (*reading.original_span(*span), index)


class _Withholder(Masker):
    """Stands in for a masker that would take too much memory. It shows no text that could hold a secret."""

    def __init__(self) -> None:
        super().__init__([])
        self.has_secrets = True

    def text(self, text: str) -> str:
        return text if len(text) < SHORTEST else WITHHELD

    def json(self, text: str) -> str:
        return text if len(text) < SHORTEST else json.dumps(WITHHELD)


def _masker_of(secrets_json: Sequence[str], numbered: bool) -> Masker | None:
    """A masker of many secrets takes long to make and much memory, so views share it and make one at a time."""
    if sum(map(len, secrets_json)) + _BYTES_PER_SECRET * len(secrets_json) < _SHARED_FROM_BYTES:
        return Masker(secrets_json, numbered=numbered)
    with _sharing:
        return _shared_masker(tuple(secrets_json), numbered)


@lru_cache(maxsize=2)
def _shared_masker(secrets_json: tuple[str, ...], numbered: bool) -> Masker | None:
    try:
        return Masker(secrets_json, numbered=numbered)
    except _TooManySecrets:
        return None


def _replaced(text: str, replacements: Iterable[tuple[int, int, str]]) -> str:
    """Each replacement is a start, an end and a new text, from the left. One that overlaps the last extends it."""
    result, shown_from = StringIO(), 0
    for start, end, new in replacements:
        if start >= shown_from:
            result.write(text[shown_from:start] + new)
        shown_from = max(shown_from, end)
    return result.getvalue() + text[shown_from:] if shown_from else text


def _as_json(text: str) -> str:
    """Without needless escapes, but for lone surrogates, which can't be sent any other way."""
    return json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _values(secret_json: str) -> Iterator[str]:
    """The strings and numbers in a secret, however deep. What a worker sent as other than JSON counts as one."""
    try:
        unvisited = [
            json.loads(
                secret_json,
                parse_int=Number,
                parse_float=Number,
                object_pairs_hook=lambda pairs: [value for _, value in pairs],
            )
        ]
    except (ValueError, RecursionError):
        unvisited = [secret_json]

    while unvisited:
        value = unvisited.pop()
        if isinstance(value, list):
            unvisited += value
        elif isinstance(value, str) and len(value) >= SHORTEST:
            yield value
            # Drivers take a connection string apart, and their errors may quote the password alone.
            if found := _URL_PASSWORD.match(value):
                yield from (each for each in (found[1], unquote(found[1])) if len(each) >= SHORTEST)


def _number_forms(number: str) -> set[str]:
    """Without its sign: as JSON has it, as Python prints it, and with commas between thousands."""
    number = number.removeprefix("-")
    forms = {number}
    if not number.isdigit():
        forms = {form.removesuffix(".0") for form in (number, repr(float(number)))}
    forms = {form for form in forms if len(form.partition("e")[0].replace(".", "").lstrip("0")) >= SHORTEST}
    return forms | {f"{int(form):,}" for form in forms if form.isdigit() and len(form) <= 20}


def _stands_alone(text: str, start: int, end: int) -> bool:
    """Whether these digits are all of a number, and not a part of a longer one, of a date or of an id."""
    neighbours = text[max(start - 1, 0) : start] + text[end : end + 1]
    if end - start < _SHORTEST_NUMBER_IN_A_WORD and any(
        each.isascii() and each.isalpha() for each in neighbours
    ):
        return False
    return bool(_NUMBER_BEGINS.match(text, start) and _NUMBER_ENDS.match(text, end))


def _string_forms(value: str) -> Iterator[str]:
    """What to look for in the readings of a text. A secret may itself hold what looks like an escape."""
    for reading in readings(value, closing_gaps=any(map(str.isspace, value))):
        yield from (reading.text, reading.text.strip())
    yield from (line for line in map(str.strip, value.splitlines()) if len(line) >= _SHORTEST_LINE)
    yield from _base64_forms(value)


def _base64_forms(value: str) -> Iterator[str]:
    data = value.encode(errors="surrogatepass")
    forms = [b64encode(data).decode(), urlsafe_b64encode(data).decode(), *(form for form, _ in _cores(data))]
    return (form for form in forms if len(form) >= _SHORTEST_BASE64)


def _short_base64_forms(value: str) -> set[tuple[str, ShortForm]]:
    if len(value) >= _SHORTEST_BASE64 or (isinstance(value, Number) and not _number_forms(value)):
        return set()
    data = value.encode(errors="surrogatepass")
    return {(form, ShortForm(data, offset)) for form, offset in _cores(data) if len(form) < _SHORTEST_BASE64}


def _cores(data: bytes) -> Iterator[tuple[str, int]]:
    """The characters of base64 that depend on the data alone, for each count of bytes before it in its group."""
    for encode in (b64encode, urlsafe_b64encode):
        for offset, first in enumerate((0, 2, 3)):
            yield encode(bytes(offset) + data)[first : (offset + len(data)) * 4 // 3].decode(), offset
