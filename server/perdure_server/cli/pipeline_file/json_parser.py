"""Parses JSON files.

The standard library does not say where in the text each value is. When an error needs a position, this module scans
the text a second time to find it.
"""

import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from perdure import InvalidRequest
from perdure._shared import limits, truncation, validation
from perdure_server.cli.pipeline_file.errors import ParseError, ValuePath, repeated_key

_TOKEN = re.compile(
    rf'(?P<key>{validation.JSON_STRING})\s*:|{validation.JSON_STRING}|[\[\]{{}}]|[^\s,\[\]{{}}"]+'
)


class NotJson(ParseError):
    """The text does not have JSON's syntax. It may still be valid YAML."""


class _Value(NamedTuple):
    path: ValuePath
    key_offset: int
    offset: int
    first_token: str


def parse_json(text: str | bytes) -> Any:
    """Parse strict JSON. Raises `ValueError` for a repeated key, NaN, infinity, or a number that is too large."""
    return json.loads(text, object_pairs_hook=_without_repeats, parse_float=_finite, parse_constant=_finite)


def parse(text: str) -> Any:
    """Like `parse_json`, but raises a `ParseError` that has the position of the mistake."""
    try:
        return parse_json(text)
    except json.JSONDecodeError as error:
        raise _syntax_error(error) from None
    except RecursionError:
        raise ParseError(f"nested far deeper than the limit of {limits.PAYLOAD_DEPTH}", offset=0) from None
    except ValueError:
        raise next(_rejected_values(text)) from None


def locate(text: str, path: ValuePath, is_in_key: bool) -> int:
    """Return the offset in the text of the value at `path`, or of its key.

    If there is no such value, this is the offset of the deepest value on the way to it. That happens for a key with
    a lone surrogate, which pydantic reports with replacement characters.
    """
    offset = 0
    for value in _values(text):
        if value.path == path:
            return value.key_offset if is_in_key else value.offset
        if value.path == path[: len(value.path)]:
            offset = value.offset
    return offset


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise InvalidRequest(f"the key {truncation.quoted(key)} is given twice")
        entries[key] = value
    return entries


def _finite(token: str) -> float:
    if not math.isfinite(number := float(token)):
        raise InvalidRequest("JSON has no NaN or infinity")
    return number


def _syntax_error(error: json.JSONDecodeError) -> NotJson:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if before.endswith(",") and after.startswith(("]", "}")):
        return NotJson("not valid JSON: remove this trailing comma", offset=len(before) - 1)
    if after.startswith(("//", "/*", "#")):
        return NotJson("not valid JSON: it has no comments; remove this one, or use YAML", offset=error.pos)
    if after.startswith(("'", "\u2018", "\u201c", "\u201d", "\u201e")):
        return NotJson('not valid JSON: a string needs straight double quotes (")', offset=error.pos)
    if after[:1].isspace() and not after[0].isascii():
        return NotJson("not valid JSON: this is a no-break or wide space; use a plain one", offset=error.pos)
    return NotJson(f"not valid JSON: {error.msg.removesuffix(' at')}", offset=error.pos)


def _rejected_values(text: str) -> Iterator[ParseError]:
    """Yield an error for each repeated key and each number that `parse_json` refuses."""
    seen = set()
    for value in _values(text):
        if value.path in seen:
            yield repeated_key(value.path, value.key_offset)
        seen.add(value.path)

        if value.first_token[0] not in '[{"':
            try:
                parse_json(value.first_token)
            except ValueError:
                problem = "JSON can't hold this number; put it in quotes, as a string"
                yield ParseError(problem, value.path, value.offset)


def _values(text: str) -> Iterator[_Value]:
    """Yield every value with its position, in order. The results are right only up to the first syntax error."""
    parts: list[str | int] = []
    key_offset = 0
    for found in _TOKEN.finditer(text):
        token = found[0]
        if found["key"]:
            parts[-1], key_offset = json.loads(found["key"]), found.start()
        elif token in ("]", "}"):
            parts.pop()
        else:
            if parts and isinstance(parts[-1], int):
                parts[-1] += 1
            yield _Value(tuple(parts), key_offset, found.start(), token)
            if token in ("[", "{"):
                parts.append(-1 if token == "[" else "")
