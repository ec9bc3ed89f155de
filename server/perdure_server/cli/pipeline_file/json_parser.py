"""Reads JSON. The standard library gives no places, so the text is gone through again if one is needed."""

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
    pass


class _Value(NamedTuple):
    trail: ValuePath
    key_offset: int
    offset: int
    first_token: str


def parse_json(text: str | bytes) -> Any:
    """Raises `ValueError` for a repeated key, and for a number that would not come back equal."""
    return json.loads(text, object_pairs_hook=_without_repeats, parse_float=_finite, parse_constant=_finite)


def parse(text: str) -> Any:
    try:
        return parse_json(text)
    except json.JSONDecodeError as error:
        raise _syntax_flaw(error) from None
    except RecursionError:
        raise ParseError(f"nested far deeper than the limit of {limits.PAYLOAD_DEPTH}", offset=0) from None
    except ValueError:
        raise next(_flaws(text)) from None


def locate(text: str, trail: ValuePath, is_in_key: bool) -> int:
    value = next(value for value in _values(text) if value.trail == trail)
    return value.key_offset if is_in_key else value.offset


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


def _syntax_flaw(error: json.JSONDecodeError) -> NotJson:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if before.endswith(",") and after.startswith(("]", "}")):
        return NotJson("not valid JSON: remove this trailing comma", offset=len(before) - 1)
    if after.startswith(("//", "/*", "#")):
        return NotJson("not valid JSON: it has no comments; remove this one, or use YAML", offset=error.pos)
    return NotJson(f"not valid JSON: {error.msg.removesuffix(' at')}", offset=error.pos)


def _flaws(text: str) -> Iterator[ParseError]:
    seen = set()
    for value in _values(text):
        if value.trail in seen:
            yield repeated_key(value.trail, value.key_offset)
        seen.add(value.trail)

        if value.first_token[0] not in '[{"':
            try:
                parse_json(value.first_token)
            except ValueError:
                problem = "JSON can't hold this number; put it in quotes, as a string"
                yield ParseError(problem, value.trail, value.offset)


def _values(text: str) -> Iterator[_Value]:
    """Every value, in order, as far as the text is valid JSON."""
    steps: list[str | int] = []
    key_offset = 0
    for found in _TOKEN.finditer(text):
        token = found[0]
        if found["key"]:
            steps[-1], key_offset = json.loads(found["key"]), found.start()
        elif token in ("]", "}"):
            steps.pop()
        else:
            if steps and isinstance(steps[-1], int):
                steps[-1] += 1
            yield _Value(tuple(steps), key_offset, found.start(), token)
            if token in ("[", "{"):
                steps.append(-1 if token == "[" else "")
