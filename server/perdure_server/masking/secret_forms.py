"""Lists the forms of a secret: the ways in which it can be written in a text."""

import json
import re
from base64 import b64encode, urlsafe_b64encode
from collections.abc import Iterator
from urllib.parse import unquote

from perdure_server.masking.decoding import decodings
from perdure_server.masking.secret_search import SHORTEST_SECRET
from perdure_server.masking.short_base64 import ShortForm

# One line of a multi-line secret, or a secret's base64, is masked only if it is at least this long, since a shorter
# one could be ordinary text. `ShortForm` finds shorter base64 with a stricter check.
_SHORTEST_LINE = 16
_SHORTEST_BASE64 = 8
# A shorter number is not masked next to a letter, since it would turn up by chance inside ids.
_SHORTEST_NUMBER_IN_A_WORD = 8

_NUMBER_BEGINS = re.compile(r"(?<![0-9])(?<![0-9]\.)")
# A number may be followed by ".0", which does not change it, but not by "-MM-DD", which makes it a year.
_NUMBER_ENDS = re.compile(r"(?![0-9]|\.0*[1-9]|-[01][0-9]-[0-3][0-9])")
_URL_PASSWORD = re.compile(r"[\w+.-]+://[^:/@]*:([^/]+)@")


class JsonNumber(str):
    """A JSON number, kept as text, since converting a huge number is slow."""


def secret_values(secret_json: str) -> Iterator[str]:
    """Yield the strings and numbers in a secret, at any depth. A secret that is not valid JSON is one string."""
    try:
        unvisited = [
            json.loads(
                secret_json,
                parse_int=JsonNumber,
                parse_float=JsonNumber,
                object_pairs_hook=lambda pairs: [value for _, value in pairs],
            )
        ]
    except (ValueError, RecursionError):
        unvisited = [secret_json]

    while unvisited:
        value = unvisited.pop()
        if isinstance(value, list):
            unvisited += value
        elif isinstance(value, str) and len(value) >= SHORTEST_SECRET:
            yield value
            # Database drivers parse a connection string, and their errors may quote the password alone.
            if found := _URL_PASSWORD.match(value):
                yield from (each for each in (found[1], unquote(found[1])) if len(each) >= SHORTEST_SECRET)


def number_forms(number: str) -> set[str]:
    """Return the ways to write a number without its sign: as in the JSON, as Python prints it, and with commas."""
    number = number.removeprefix("-")
    forms = {number}
    if not number.isdigit():
        forms = {form.removesuffix(".0") for form in (number, repr(float(number)))}
    forms = {
        form for form in forms if len(form.partition("e")[0].replace(".", "").lstrip("0")) >= SHORTEST_SECRET
    }
    return forms | {f"{int(form):,}" for form in forms if form.isdigit() and len(form) <= 20}


def stands_alone(text: str, start: int, end: int) -> bool:
    """Return whether these digits are a number on their own, and not a part of a longer number, a date or an id."""
    neighbours = text[max(start - 1, 0) : start] + text[end : end + 1]
    if end - start < _SHORTEST_NUMBER_IN_A_WORD and any(
        each.isascii() and each.isalpha() for each in neighbours
    ):
        return False
    return bool(_NUMBER_BEGINS.match(text, start) and _NUMBER_ENDS.match(text, end))


def string_forms(value: str) -> Iterator[str]:
    """Yield the texts to search for on behalf of a string secret.

    The secret is decoded as the searched text will be, since it may itself contain what looks like an escape.
    """
    for decoded in decodings(value, collapse_whitespace=any(map(str.isspace, value))):
        yield from (decoded.text, decoded.text.strip())
    yield from (line for line in map(str.strip, value.splitlines()) if len(line) >= _SHORTEST_LINE)
    yield from base64_forms(value)


def base64_forms(value: str) -> Iterator[str]:
    data = value.encode(errors="surrogatepass")
    forms = [
        b64encode(data).decode(),
        urlsafe_b64encode(data).decode(),
        *(form for form, _ in _base64_middles(data)),
    ]
    return (form for form in forms if len(form) >= _SHORTEST_BASE64)


def short_base64_forms(value: str) -> set[tuple[str, ShortForm]]:
    if len(value) >= _SHORTEST_BASE64 or (isinstance(value, JsonNumber) and not number_forms(value)):
        return set()
    data = value.encode(errors="surrogatepass")
    return {
        (form, ShortForm(data, offset))
        for form, offset in _base64_middles(data)
        if len(form) < _SHORTEST_BASE64
    }


def _base64_middles(data: bytes) -> Iterator[tuple[str, int]]:
    """Yield the base64 characters that depend on `data` alone, with the offset of `data` that produces them.

    Inside longer base64, `data` can begin 0, 1 or 2 bytes into a group of three, and each offset gives other
    characters.
    """
    for encode in (b64encode, urlsafe_b64encode):
        for offset, first in enumerate((0, 2, 3)):
            yield encode(bytes(offset) + data)[first : (offset + len(data)) * 4 // 3].decode(), offset
