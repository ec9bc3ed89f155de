"""Reads the body of a request as JSON text."""

import json
import math
import re
from collections.abc import Iterable
from urllib.parse import parse_qsl

from perdure._shared import limits, truncation, validation
from perdure._shared.errors import InvalidRequest
from perdure_server.core import json_paths

_FORM = "application/x-www-form-urlencoded"
# curl and urllib call any body a form. A real one is a single line that begins with a field's name.
_FORM_TEXT = re.compile(r'[^\s{\["<,=][^\s"<,=]*=.*')
_FORM_FIELDS = 1_000
# A number can be too large for a float only if it has a long exponent or very many digits.
_MAY_OVERFLOW = re.compile(r"[eE]\+?[0-9]{3}|(?<![0-9])[0-9]{200}")


def text_of(body: bytes) -> str:
    try:
        return body.decode("utf-8-sig").strip(" \t\r\n")
    except UnicodeDecodeError:
        raise InvalidRequest("the body is not UTF-8 text, so it is not valid JSON") from None


def as_json(body: bytes) -> str:
    """Return the body, which must be JSON or empty. Its Content-Type is ignored, since curl calls any body a form."""
    if text := text_of(body):
        try:
            validation.check_json(text, "the body", limits.PAYLOAD_BYTES)
        except InvalidRequest as error:
            if not str(error).endswith("(char 0)"):
                raise
            raise InvalidRequest(
                'the body is not valid JSON; send an object, or a text in quotes, as in "Ada"'
            ) from None
        if _MAY_OVERFLOW.search(text):
            json.loads(text, parse_int=len, parse_float=_refuse_if_infinite)
    return text


def _refuse_if_infinite(number: str) -> None:
    if math.isinf(float(number)):
        raise InvalidRequest(
            f"the body is not valid JSON: the number {truncation.quoted(number)} is too large, and would be "
            "read as infinity"
        )


def as_json_or_form(body: bytes, content_type: str) -> str:
    """Like `as_json`, but turn a form, which some providers send, into an object of its fields."""
    text = text_of(body)
    if media_type(content_type) != _FORM or not _FORM_TEXT.fullmatch(text):
        return as_json(body)

    try:
        pairs = parse_qsl(text, keep_blank_values=True, errors="strict", max_num_fields=_FORM_FIELDS)
    except ValueError:
        raise InvalidRequest(
            f"the body is neither JSON nor a UTF-8 form of at most {_FORM_FIELDS} fields"
        ) from None
    return as_json(json.dumps(_fields(pairs), ensure_ascii=False).encode())


def with_parameters(payload: str, parameters: Iterable[tuple[str, str]]) -> str:
    """Add an address's parameters to a payload as fields, or refuse them if that would lose anything."""
    if not (fields := _fields(parameters)):
        return payload
    own = json_paths.DECODER.decode(payload or "{}")
    if not isinstance(own, dict):
        raise InvalidRequest(
            f"the address has the parameter {truncation.quoted(next(iter(fields)))}, but the body is not an object "
            "that it could be added to; send an object, a form or no body"
        )
    for name in sorted(fields.keys() & own.keys()):
        if fields.pop(name) != own[name]:
            raise InvalidRequest(
                f"the address and the body give different values for {truncation.quoted(name)}; send only one"
            )

    if not fields:
        return payload
    added = json.dumps(fields, ensure_ascii=False)
    # The body's own text is kept, since writing it anew could change its numbers.
    return f"{payload[:-1]}, {added[1:]}" if own else added


def _fields(pairs: Iterable[tuple[str, str]]) -> dict[str, str | list[str]]:
    """Return each name's value, or its list of values if it has several."""
    fields: dict[str, list[str]] = {}
    for name, value in pairs:
        fields.setdefault(name, []).append(value)
    return {name: values[0] if len(values) == 1 else values for name, values in fields.items()}


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()
