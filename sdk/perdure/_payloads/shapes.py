"""Shapes, which say what a value is beyond its JSON, and their text, which is the payload's hints.

A payload's shapes form a table without duplicates. A shape refers to others by their index in it, and the
last is that of the whole value. Shapes name types, fields and zones. They hold no value and no mapping key.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from itertools import chain, groupby, repeat
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from uuid import UUID

import pydantic
import pydantic_core

from perdure._payloads.errors import PayloadError

# Hints that begin otherwise come from another SDK, and are ignored.
_FORMAT = "py1"
PLAIN_HINTS = f"{_FORMAT}[]"
_CACHED_SIZE = 2048

T = TypeVar("T")

SEQUENCES: dict[str, type] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "deque": deque,
}
# The types that a reader can build with no help from its annotation. A subclass comes before its base.
SCALARS: dict[str, type] = {
    "bool": bool,
    "int": int,
    "float": float,
    "str": str,
    "datetime": datetime,
    "date": date,
    "time": time,
    "timedelta": timedelta,
    "Decimal": Decimal,
    "UUID": UUID,
    "bytes": bytes,
    "Path": Path,
}
# The zone of a time whose `tzinfo` is neither a `ZoneInfo` nor an offset of whole minutes.
UNKNOWN_ZONE = "?"

# Pairs of a shape's index and of how many items in a row have that shape.
Runs = tuple[tuple[int, int], ...]


class Shape(NamedTuple):
    # "json", "record" (a model or dataclass), "enum", "mapping", "other", or a key of SEQUENCES or SCALARS.
    kind: str
    # The value's class, unless the kind says it all: its name, its module and qualified name, and its bases.
    name: str = ""
    place: str = ""
    bases: tuple[str, ...] = ()
    # A sequence's items, a mapping's values, or a model's extra fields, in order. Empty if all are plain.
    items: Runs = ()
    keys: Runs = ()
    # A record's fields that are not plain. For a subclass of another record, all of them.
    fields: tuple[tuple[str, int], ...] = ()
    unset: tuple[str, ...] = ()
    # The fields that the class's own code would change when it reads them, and those that can't be put back.
    kept: tuple[str, ...] = ()
    lost: tuple[str, ...] = ()
    zone: str = ""
    fold: int = 0


# The shape of a value that JSON says all about. It has index 0 in every table.
JSON = Shape("json")
# As the last shape, this says that the value, which is its one item, already has the annotation's type.
EXACT = "exact"

Table = tuple[Shape, ...]

# A plain value from this SDK has an equal table, but not this very one.
NO_HINTS: Table = (JSON,)


def cached_if_short(function: Callable[..., T]) -> Callable[..., T]:
    """Cache a function whose first argument is a table or hints. The same few short ones come again and again."""
    cached = lru_cache(maxsize=256)(function)

    def call(first: Table | str, *others: Any) -> T:
        size = (
            len(first)
            if isinstance(first, str)
            else sum([16 + len(each.items) + len(each.keys) for each in first])
        )
        return (cached if size <= _CACHED_SIZE else function)(first, *others)

    return call


@cached_if_short
def to_hints(table: Table) -> str:
    entries = [{key: part for key, part in shape._asdict().items() if part} for shape in table[1:]]
    return _FORMAT + pydantic_core.to_json(entries, ensure_ascii=True).decode()


def from_hints(hints: str) -> Table:
    if not hints.startswith(f"{_FORMAT}["):
        return NO_HINTS

    try:
        table = (JSON, *adapter(tuple[Shape, ...]).validate_json(hints.removeprefix(_FORMAT)))
    except ValueError:
        raise PayloadError("its hints are damaged") from None
    for position, shape in enumerate(table):
        runs = [*shape.items, *shape.keys, *((index, 1) for _, index in shape.fields)]
        if not all(0 <= index < position and count > 0 for index, count in runs):
            raise PayloadError("its hints are damaged")
    return table


@lru_cache(maxsize=32)
def adapter(annotation: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(annotation)


def to_runs(indexes: list[int]) -> Runs:
    return tuple((index, len(list(run))) for index, run in groupby(indexes)) if any(indexes) else ()


def from_runs(runs: Runs, count: int, table: Table) -> Iterable[Shape]:
    """The shapes of `count` items. A validator may have changed the count, so that only one shape for all is sure."""
    if sum(length for _, length in runs) == count:
        return chain.from_iterable(repeat(table[index], length) for index, length in runs)
    return repeat(table[runs[0][0]] if len(runs) == 1 else JSON, count)


@lru_cache(maxsize=1024)
def shape_of_type(cls: type) -> Shape:
    """The part of a value's shape that follows from its type."""
    place = f"{cls.__module__}.{cls.__qualname__}"
    if _is_record(cls):
        bases = (base for base in cls.__mro__[1:] if _is_record(base) and base is not pydantic.BaseModel)
        names = tuple(base.__name__ for base in bases if base is not pydantic.RootModel)
        return Shape("record", cls.__name__, place, names)
    if issubclass(cls, Enum):
        return Shape("enum", cls.__name__, place)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return Shape("tuple", cls.__name__, place)

    for kind, base in chain(SCALARS.items(), SEQUENCES.items(), [("mapping", Mapping), ("bytes", bytearray)]):
        if issubclass(cls, base):
            return Shape(kind)
    return JSON if cls is type(None) else Shape("other", cls.__name__)


def shape_of(value: object) -> Shape:
    cls: type = type(value)
    return shape_of_type(cls)


def _is_record(cls: type) -> bool:
    return issubclass(cls, pydantic.BaseModel) or hasattr(cls, "__dataclass_fields__")


def generic_origin(cls: type) -> type:
    """`Page` for the model `Page[Item]`, and otherwise the class itself."""
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls
