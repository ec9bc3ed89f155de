"""The codec's work with pydantic. A value that would not come back equal is refused."""

import dataclasses
import json
import math
import re
from collections import deque
from collections.abc import Iterator, Mapping
from decimal import Decimal
from enum import Enum
from typing import Any

import pydantic
import pydantic_core

from perdure._codec import QUOTED_VALUE
from perdure._errors import InvalidRequest
from perdure._limits import PAYLOAD_DEPTH, cut_name

_SURROGATE = re.compile("[\ud800-\udfff]")
# Python refuses to read an integer of more than 4,300 digits.
_LONGEST_INTEGER_BITS = 14_000
_ERRORS_SHOWN = 5
_SECRETS = (pydantic.SecretStr, pydantic.SecretBytes, pydantic.Secret)


def adapter_for(annotation: Any) -> pydantic.TypeAdapter[Any]:
    try:
        return pydantic.TypeAdapter(annotation)
    except pydantic.PydanticUserError as error:
        raise TypeError(str(error)) from None


def encode(value: Any, adapter: pydantic.TypeAdapter[Any] | None, field: str) -> str:
    inspection = _Inspection()
    try:
        inspection.visit(value, 0)
    except _Unfit as unfit:
        raise InvalidRequest(f"{_path(field, reversed(unfit.reversed_path))}: {unfit}") from None

    by_alias = inspection.aliases_read_back
    try:
        if adapter is None:
            data = pydantic_core.to_json(value, by_alias=by_alias, round_trip=True)
        else:
            data = adapter.dump_json(value, warnings="error", by_alias=by_alias, round_trip=True)
    except ValueError as error:
        reason = " ".join(QUOTED_VALUE.sub("input_type=", str(error)).split())
        raise InvalidRequest(f"{field} cannot be encoded: {reason}") from None

    if inspection.has_sets:
        data = pydantic_core.to_json(_with_sets_sorted(value, json.loads(data)))
    return data.decode()


def decode(text: str, adapter: pydantic.TypeAdapter[Any] | None, field: str) -> Any:
    try:
        return (
            json.loads(text) if adapter is None else adapter.validate_json(text, by_alias=True, by_name=True)
        )
    except pydantic.ValidationError as error:
        problems = [f"{_path(field, each['loc'])}: {each['msg']}" for each in error.errors()[:_ERRORS_SHOWN]]
        raise InvalidRequest("; ".join(problems)) from None
    except ValueError as error:
        raise InvalidRequest(f"{field} cannot be decoded: {error}") from None


def revealed(secret: Any) -> Any:
    return secret.get_secret_value() if isinstance(secret, _SECRETS) else secret


class _Unfit(Exception):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reversed_path: list[object] = []


class _Inspection:
    """Finds what pydantic would alter in silence."""

    def __init__(self) -> None:
        self.aliases_read_back = True
        self.has_sets = False

    def visit(self, value: Any, depth: int) -> None:
        if value is None or isinstance(value, (str, int, float)):
            _check_scalar(value)
            return

        members = self._members(value)
        if members is None:
            _check_object(value)
            return
        if depth == PAYLOAD_DEPTH:
            raise _Unfit(f"it is nested deeper than the limit of {PAYLOAD_DEPTH}, or contains itself")

        for key, member in members:
            try:
                self.visit(member, depth + 1)
            except _Unfit as unfit:
                unfit.reversed_path.append(key)
                raise

    def _members(self, value: Any) -> Any:
        if isinstance(value, list | tuple | set | frozenset | deque):
            self.has_sets |= isinstance(value, set | frozenset)
            return enumerate(value)
        if isinstance(value, Mapping):
            _check_keys(value)
            return value.items()

        if isinstance(value, pydantic.BaseModel):
            members = list(value)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            members = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
        else:
            return None

        fields = getattr(type(value), "__pydantic_fields__", {})
        for name, field in fields.items():
            # A field that is written under one name and read under another would be lost.
            if field.serialization_alias not in (None, name, field.validation_alias):
                self.aliases_read_back = False
            if field.exclude and name in getattr(value, "model_fields_set", ()):
                raise _Unfit(f"its field {name!r} is set, but would be lost, since it has exclude=True")
        return [(name, member) for name, member in members if not (name in fields and fields[name].exclude)]


def _check_scalar(value: object) -> None:
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            raise _Unfit("the string holds a lone surrogate, which is not Unicode text")
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise _Unfit(f"JSON has no {'NaN' if math.isnan(value) else 'infinity'}")
    elif isinstance(value, int) and value.bit_length() > _LONGEST_INTEGER_BITS:
        raise _Unfit(f"the integer has more than {_LONGEST_INTEGER_BITS} bits")


def _check_object(value: object) -> None:
    if isinstance(value, _SECRETS):
        raise _Unfit(f"a {type(value).__name__} would be stored as stars; pass it among the run's secrets")
    if isinstance(value, Decimal) and not value.is_finite():
        raise _Unfit("JSON has no NaN or infinity")
    if isinstance(value, Iterator):
        raise _Unfit("an iterator would be used up; pass a list")
    if isinstance(value, Enum):
        _check_scalar(value.value)
        return

    try:
        pydantic_core.to_jsonable_python(value)
    except ValueError:
        if isinstance(value, bytes | bytearray):
            raise _Unfit("the bytes are not UTF-8; encode them, for example as base64") from None
        raise _Unfit(f"{type(value).__name__!r} objects have no JSON form") from None


def _check_keys(mapping: Mapping[Any, Any]) -> None:
    if all(type(key) is str and key.isascii() for key in mapping):
        return

    for key in mapping:
        if key is None or isinstance(key, tuple | frozenset):
            raise _Unfit(f"a key of type {type(key).__name__} would come back as a string")
        _check_scalar(key)
    try:
        as_text = pydantic_core.to_jsonable_python(dict.fromkeys(mapping))
    except (TypeError, ValueError):
        raise _Unfit("a key has no JSON form") from None
    if len(as_text) < len(mapping):
        raise _Unfit("two keys would become the same JSON string")


def _path(field: str, steps: Any) -> str:
    parts = [f"[{step}]" if isinstance(step, int) else f".{cut_name(str(step), 60)}" for step in steps]
    return field + "".join(parts if len(parts) <= 12 else [*parts[:12], "..."])


def _with_sets_sorted(value: Any, plain: Any) -> Any:
    """`plain` is the JSON of `value`. A set's order differs between processes, and a request's must not."""
    if isinstance(value, pydantic.RootModel):
        return _with_sets_sorted(value.root, plain)

    if (
        isinstance(value, list | tuple | set | frozenset | deque)
        and isinstance(plain, list)
        and len(plain) == len(value)
    ):
        items = list(map(_with_sets_sorted, value, plain))
        return sorted(items, key=json.dumps) if isinstance(value, set | frozenset) else items
    if not isinstance(plain, dict):
        return plain

    if isinstance(value, Mapping):
        members = dict(zip(plain, value.values(), strict=False))
    else:
        fields = getattr(type(value), "__pydantic_fields__", {})
        names = {field.serialization_alias or name: name for name, field in fields.items()}
        members = {key: getattr(value, str(names.get(key, key)), None) for key in plain}
    return {key: _with_sets_sorted(members.get(key), item) for key, item in plain.items()}
