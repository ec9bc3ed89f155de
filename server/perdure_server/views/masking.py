"""Replaces a run's secrets wherever they appear. It is done on reading, so it covers older text too."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from sqlalchemy import Connection

from perdure._limits import CUT_MARKER, JSON_STRING
from perdure.v1 import run_pb2
from perdure_server.store import bulk, tables

REDACTED = "[REDACTED]"
REDACTED_JSON = json.dumps(REDACTED)

_SHORTEST = 4
_STRING_OR_NUMBER = re.compile(rf"{JSON_STRING}|-?[0-9][0-9.eE+-]*")


class Masker:
    def __init__(self, secrets_json: Iterable[str], *, numbered: bool = False) -> None:
        """With `numbered`, different secrets get different placeholders, so code can still tell them apart."""
        values = dict.fromkeys(value for text in secrets_json for value in _strings(text))
        self._secrets = {
            form: f"[REDACTED-{number}]" if numbered else REDACTED
            for number, value in enumerate(values, 1)
            for form in _forms(value)
        }

        # Looking secrets up by their first characters keeps the cost apart from how many there are.
        lengths = defaultdict(set)
        for secret in self._secrets:
            lengths[secret[:_SHORTEST]].add(len(secret))
        self._lengths = {head: sorted(found, reverse=True) for head, found in lengths.items()}

        columns = ("".join({re.escape(head[at]) for head in lengths}) for at in range(_SHORTEST))
        self._heads = re.compile("".join(f"[{column}]" for column in columns)) if lengths else None

    @classmethod
    def of_run(cls, connection: Connection, run_id: str, *, numbered: bool = False) -> "Masker":
        found = sorted(map(tuple, bulk.select(connection, tables.masks, [(run_id,)])))
        return cls((secret.decode() for _, _, secret in found), numbered=numbered)

    def text(self, text: str) -> str:
        if self._heads is None:
            return text

        pieces, shown_from = [], 0
        for start, end in self._spans(text, self._heads):
            if start >= shown_from:
                pieces += [text[shown_from:start], self._secrets.get(text[start:end], REDACTED)]
            shown_from = max(shown_from, end)
        return "".join(pieces) + text[shown_from:]

    def json(self, text: str) -> str:
        """Still valid JSON, and untouched wherever no secret is."""
        return text if self._heads is None else _STRING_OR_NUMBER.sub(self._token, text)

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

    def _token(self, found: re.Match[str]) -> str:
        token = found[0]
        plain = json.loads(token) if "\\" in token else token.strip('"')
        masked = self.text(plain)
        return token if masked == plain else _as_json(masked)

    def _spans(self, text: str, heads: re.Pattern[str]) -> Iterator[tuple[int, int]]:
        cut_at = len(text) - len(CUT_MARKER) if text.endswith(CUT_MARKER) else None

        found = heads.search(text)
        while found:
            start = found.start()
            for length in self._lengths.get(found[0], ()):
                if text[start : start + length] in self._secrets:
                    yield start, start + length
                    break
                # A secret that a size limit cut in two is no less secret.
                if (
                    cut_at is not None
                    and start < cut_at < start + length
                    and self._begins(text[start:cut_at])
                ):
                    yield start, cut_at
                    break
            found = heads.search(text, start + 1)

    def _begins(self, piece: str) -> bool:
        return any(secret.startswith(piece) for secret in self._secrets)


def _as_json(text: str) -> str:
    """Without needless escapes, but for lone surrogates, which can't be sent any other way."""
    return json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _strings(secret_json: str) -> Iterator[str]:
    """The string values in a secret, however deep. What a worker sent as other than JSON counts as one."""
    try:
        unvisited = [
            json.loads(secret_json, parse_int=len, object_pairs_hook=lambda pairs: [v for _, v in pairs])
        ]
    except (ValueError, RecursionError):
        unvisited = [secret_json]

    while unvisited:
        value = unvisited.pop()
        if isinstance(value, list):
            unvisited += value
        elif isinstance(value, str) and len(value) >= _SHORTEST:
            yield value


def _forms(value: str) -> set[str]:
    """A value as it may be printed: plainly, as JSON, by Python's repr, or by one of those after another."""
    if value.isascii() and value.isprintable() and not set(value) & set("\\\"'"):
        return {value}

    once = {value, *_escaped(value)}
    return once.union(*map(_escaped, once))


def _escaped(text: str) -> set[str]:
    as_bytes = repr(text.encode(errors="surrogatepass"))[1:]
    quoted = {json.dumps(text), json.dumps(text, ensure_ascii=False), repr(text), ascii(text), as_bytes}
    return {form[1:-1] for form in quoted}
