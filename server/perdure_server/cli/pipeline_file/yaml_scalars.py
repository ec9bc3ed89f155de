"""Converts a YAML scalar to a Python value, following the core schema of YAML 1.2.

PyYAML's own conversion is not used because it follows YAML 1.1, where NO means false and 12:30 means 750.
"""

import math
import re
from decimal import Decimal

from yaml import ScalarEvent

Scalar = str | int | float | bool | None

CORE_TAG = "tag:yaml.org,2002:"
UNKNOWN_TAG = "'!' begins a tag, and only those of JSON's types are read; put text in quotes"

_WORDS: dict[str, Scalar] = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL"], None),
    **dict.fromkeys(["true", "True", "TRUE"], True),
    **dict.fromkeys(["false", "False", "FALSE"], False),
}
_NUMBER = re.compile(
    r"(?P<integer>[-+]?[0-9]++|0o[0-7]++|0x[0-9a-fA-F]++)"
    r"|(?P<float>[-+]?(?:\.[0-9]++|[0-9]++(?:\.[0-9]*+)?)(?:[eE][-+]?[0-9]++)?)"
    r"|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)"
)
_LEADING_ZERO = re.compile("[-+]?0[0-9]")
_DECIMAL = re.compile(r"-?[0-9]*+\.[0-9]*+")
# The numbers that would not come out as they were written. Each has what would be lost, and how to avoid that.
_LOST_FORMS = [
    (re.compile(r"\+.+"), "a plus sign", "drop the sign"),
    (re.compile(r"-?[0-9]*+\.[0-9]+0"), "a trailing zero", "drop the zero"),
    (re.compile("0[xo].+"), "0x or 0o", "write it in decimal"),
    (re.compile("[0-9]++[eE][0-9]++"), "an 'e' between digits", "write 'e+'"),
]
# Text copied from a web page often has no-break spaces. YAML does not treat them as spaces, so one that is used
# as indentation, or after a key or a dash, would silently become part of a string.
_ODD_SPACE = re.compile(r"(?:-|[\w-]++:)?[\xa0\u2000-\u200a\u202f\u3000]")
_TYPES = {"null": type(None), "bool": bool, "int": int, "float": float}


class InvalidScalar(Exception):
    """The scalar is ambiguous, or has no JSON equivalent. The parser adds the position."""


def scalar_value(scalar: ScalarEvent, *, may_be_text: bool) -> Scalar:
    """Convert the scalar. `may_be_text` says that a string would be as welcome in its place as a number."""
    if scalar.tag is None:
        value = scalar.value if scalar.style else _unquoted(scalar.value)
        if may_be_text and type(value) in (int, float):
            _refuse_lost_form(scalar.value)
        return value
    if scalar.tag == f"{CORE_TAG}str" or (scalar.tag == "!" and scalar.value):
        return scalar.value

    wanted = _TYPES.get(scalar.tag.removeprefix(CORE_TAG))
    if wanted is None:
        raise InvalidScalar(UNKNOWN_TAG)

    value = _unquoted(scalar.value)
    if wanted is float and scalar.value.lstrip("+-").isdecimal():
        value = _unquoted(f"{scalar.value}.0")
    if type(value) is not wanted:
        raise InvalidScalar("the value does not fit its tag")
    return value


def _refuse_lost_form(number: str) -> None:
    """Raise `InvalidScalar` if the number may be a phone number, a version or a hash that reading it would change."""
    for pattern, feature, fix in _LOST_FORMS:
        if pattern.fullmatch(number):
            raise InvalidScalar(
                f"a number with {feature} is ambiguous; put it in quotes for a string, or {fix}"
            )
    if _DECIMAL.fullmatch(number) and Decimal(number) != Decimal(repr(float(number))):
        raise InvalidScalar("this number would lose digits; put it in quotes for a string, or round it")


def _unquoted(text: str) -> Scalar:
    if text in _WORDS:
        return _WORDS[text]
    if not text.isascii() and _ODD_SPACE.match(text):
        raise InvalidScalar("a no-break or wide space is not a space to YAML; use a plain one, or quotes")

    number = _NUMBER.fullmatch(text)
    if number is None:
        return text
    if _LEADING_ZERO.match(text):
        raise InvalidScalar(
            "a number with a leading zero is ambiguous; put it in quotes for a string, or drop the zero"
        )

    if number["integer"]:
        try:
            return int(text, 0)
        except ValueError:
            raise InvalidScalar("the integer has too many digits; put it in quotes, as a string") from None
    if number["float"] and math.isfinite(float(text)):
        return float(text)
    raise InvalidScalar("JSON can't hold this number; put it in quotes, as a string")
