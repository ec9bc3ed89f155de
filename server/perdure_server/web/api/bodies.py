"""Reads the body of a request as JSON text."""

import json
import re
from urllib.parse import parse_qsl

from perdure._shared import limits, validation
from perdure._shared.errors import InvalidRequest

_FORM = "application/x-www-form-urlencoded"
# curl and urllib call any body a form. A real one is a single line that begins with a field's name.
_FORM_TEXT = re.compile(r'[^\s{\["<,=][^\s"<,=]*=.*')
_FORM_FIELDS = 1_000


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
    return text


def as_json_or_form(body: bytes, content_type: str) -> str:
    """Like `as_json`, but turn a form, which some providers send, into an object of its fields."""
    text = text_of(body)
    if media_type(content_type) != _FORM or not _FORM_TEXT.fullmatch(text):
        return as_json(body)

    fields: dict[str, list[str]] = {}
    try:
        for name, value in parse_qsl(
            text, keep_blank_values=True, errors="strict", max_num_fields=_FORM_FIELDS
        ):
            fields.setdefault(name, []).append(value)
    except ValueError:
        raise InvalidRequest(
            f"the body is neither JSON nor a UTF-8 form of at most {_FORM_FIELDS} fields"
        ) from None
    plain = {name: values[0] if len(values) == 1 else values for name, values in fields.items()}
    return as_json(json.dumps(plain, ensure_ascii=False).encode())


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()
