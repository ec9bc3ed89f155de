"""The keys that each part of a file takes, and the types of their values."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

from perdure._shared.truncation import quoted
from perdure_server.cli.pipeline_file.errors import ParseError, ValuePath


class Shape(NamedTuple):
    name: str
    # None stands for any.
    types: tuple[type, ...] | None
    members: "Shape | None" = None
    choices: tuple[str, ...] = ()


_ANY = Shape("anything", None)
_STRING = Shape("a string", (str,))
_SCALAR = Shape("a string, a number, true or false", (str, int, float, bool))
_FLAG = Shape("true or false", (bool,))
_WHOLE = Shape("a whole number", (int,))
_SECONDS = Shape("a number of seconds, such as 90", (int, float))
_MAPPING = Shape("a mapping", (dict,))
_LABELS = Shape("a mapping", (dict,), _STRING)

STAGES = Shape("a list of stages", (list,))
PIPELINE = {
    "name": _STRING,
    "stages": STAGES,
    "labels": _LABELS,
    "values": _MAPPING,
    "secrets": _MAPPING,
    "result": _STRING,
}
ANY_STAGE = {
    "name": _STRING,
    "depends_on": Shape("a list of names, such as [load, check]", (list,), _STRING),
    "run_if_failed": _FLAG,
    "continue_on_failure": _FLAG,
    "labels": _LABELS,
}
HANDLER_STAGE = {
    "handler": _STRING,
    "input": _ANY,
    "event": _FLAG,
    "timeout": _SECONDS,
    "progress_timeout": _SECONDS,
    "retry": Shape("a mapping, such as {max_retries: 3}", (dict,)),
    "poll": Shape("a mapping, such as {path: state}", (dict,)),
    "priority": _WHOLE,
}
WAITS = {
    "approval": Shape("a mapping, such as {timeout: 3600} or {}", (dict,)),
    "wait_for_signal": Shape("a mapping, such as {signal: paid} or {}", (dict,)),
    "sleep": _SECONDS,
}
STAGE = ANY_STAGE | HANDLER_STAGE | WAITS
SETTINGS = {
    "retry": {
        "max_retries": _WHOLE,
        "interval": _SECONDS,
        "backoff": Shape("fixed, linear or exponential", (str,), choices=("fixed", "linear", "exponential")),
        "max_interval": _SECONDS,
        "jitter": _FLAG,
        "on": Shape("a list of error codes", (list, str), _STRING),
    },
    "poll": {
        "path": _STRING,
        "equals": _SCALAR,
        "interval": _SECONDS,
        "timeout": _SECONDS,
        "min_attempts": _WHOLE,
    },
    "approval": {"message": _SCALAR._replace(name="a string"), "timeout": _SECONDS},
    "wait_for_signal": {"signal": _STRING, "timeout": _SECONDS},
}

_TYPE_NAMES = {
    type(None): "null",
    bool: "a boolean",
    int: "a number",
    float: "a decimal number",
    str: "a string",
    list: "a list",
    dict: "a mapping",
}


def fields(
    given: Any, trail: ValuePath, shapes: Mapping[str, Shape], required: Iterable[str] = ()
) -> dict[str, Any]:
    """The entries that are not null, after checking that each is known and of the right shape."""
    if not isinstance(given, dict):
        raise ParseError(
            f"expected a mapping with {' and '.join(required)}, not {_TYPE_NAMES[type(given)]}", trail
        )

    entries = {}
    for key, value in given.items():
        if key not in shapes:
            hint = _nearest(key, shapes) or f"the keys here are {', '.join(shapes)}"
            raise ParseError(f"unknown key {quoted(key)}; {hint}", (*trail, key), is_in_key=True)
        if value is not None:
            check(value, (*trail, key), shapes[key])
            entries[key] = value

    for key in required:
        if key not in entries:
            raise ParseError(f"{key!r} needs a value" if key in given else f"{key!r} is missing", trail)
    return entries


def check(value: Any, trail: ValuePath, shape: Shape) -> None:
    if shape.types is not None and type(value) not in shape.types:
        fix = "; put it in quotes" if shape is _STRING and isinstance(value, int | float) else ""
        raise ParseError(f"expected {shape.name}, not {_TYPE_NAMES[type(value)]}{fix}", trail)

    if shape.choices and value not in shape.choices:
        raise ParseError(
            "; ".join(filter(None, [f"expected {shape.name}", _nearest(value, shape.choices)])), trail
        )

    if shape.members is not None and not isinstance(value, str):
        for step, member in value.items() if isinstance(value, dict) else enumerate(value):
            check(member, (*trail, step), shape.members)


def _nearest(word: str, known: Iterable[str]) -> str | None:
    nearest = get_close_matches(word.lower(), known, 1)
    return f"did you mean {nearest[0]!r}?" if nearest else None
