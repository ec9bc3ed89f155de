"""Validates part of a file against a model of `schema.py`, and rewords pydantic's error.

Pydantic's own messages name Python types and quote the value, which may be a secret.
"""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from perdure._shared.truncation import quoted
from perdure_server.cli.pipeline_file.errors import ParseError, ValuePath
from perdure_server.cli.pipeline_file.schema import describe, without_none

_VALUE_NAMES = {
    type(None): "null",
    bool: "a boolean",
    int: "a number",
    float: "a decimal number",
    str: "a string",
    list: "a list",
    dict: "a mapping",
}


def validate(model: type[BaseModel], value: Any, path: ValuePath) -> None:
    """Raise `ParseError` for the first mistake in `value`, which is at `path` in its file."""
    if not isinstance(value, dict):
        required = [key for key, field in model.model_fields.items() if field.is_required()]
        raise wrong_type(f"a mapping with {' and '.join(required)}", value, path)

    try:
        model.model_validate(value)
    except ValidationError as error:
        raise _reworded(_first_in_file(error.errors(include_url=False), value), model, path) from None


def wrong_type(expected: str, value: Any, path: ValuePath, advice: str = "") -> ParseError:
    return ParseError(f"expected {expected}, not {_VALUE_NAMES[type(value)]}{advice}", path)


def _first_in_file(errors: list[ErrorDetails], value: Any, depth: int = 0) -> ErrorDetails:
    """Return the error whose key comes first in the file. Pydantic lists errors in the order of the model's fields.

    A missing key comes last, because its cause is often a misspelt key, which has the more helpful message.
    """
    by_key: dict[str | int, list[ErrorDetails]] = {}
    for error in errors:
        if len(error["loc"]) > depth:
            by_key.setdefault(error["loc"][depth], []).append(error)

    for key in value if isinstance(value, dict) else ():
        if key in by_key:
            return _first_in_file(by_key[key], value[key], depth + 1)
    return errors[0]


def _reworded(error: ErrorDetails, model: type[BaseModel], path: ValuePath) -> ParseError:
    """Turn pydantic's error into a `ParseError`.

    Its location is followed through the models to learn what was expected.
    """
    annotation: Any = model
    expected, value, location = "", error["input"], error["loc"]
    if error["type"] == "string_unicode":
        # A key has a lone surrogate. Pydantic gives such a key as the input, and leaves it out of the location.
        location = (*location, value)

    for depth, part in enumerate(location, 1):
        if get_origin(annotation) in (list, dict):
            annotation = get_args(annotation)[-1]
            expected = describe(annotation)
        elif fields := getattr(annotation, "model_fields", None):
            if part not in fields:
                hint = _did_you_mean(str(part), fields) or f"the keys here are {', '.join(fields)}"
                return ParseError(f"unknown key {quoted(str(part))}; {hint}", (*path, part), is_in_key=True)
            if depth == len(location) and error["type"] == "missing":
                return ParseError(f"{part!r} is missing", path)
            if depth == len(location) and value is None and fields[part].is_required():
                return ParseError(f"{part!r} needs a value", path)
            annotation, expected = without_none(fields[part].annotation), fields[part].description
        else:
            # The rest of the location names a member of a union, and is not a place in the file.
            break
        path = (*path, part)

    if error["type"] == "literal_error" and isinstance(value, str):
        hint = _did_you_mean(value, get_args(annotation))
        return ParseError(f"expected {expected}; {hint}" if hint else f"expected {expected}", path)

    needs_quotes = annotation is str and isinstance(value, int | float)
    return wrong_type(expected, value, path, "; put it in quotes" if needs_quotes else "")


def _did_you_mean(word: str, known: Iterable[str]) -> str:
    nearest = get_close_matches(word.lower(), known, 1)
    return f"did you mean {nearest[0]!r}?" if nearest else ""
