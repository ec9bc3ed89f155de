"""Shapes, which record what a value's JSON leaves out, such as its class. Hints are serialized shapes.

A payload's shapes form a table without duplicates. A shape refers to others by their index in the table, and
the last shape is that of the whole value. Shapes name types, fields and time zones. They contain no value and
no mapping key, so they can't leak a secret. Hints are stored, so the fields of `Shape` must keep their names.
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

from perdure._payloads.blob import Blob
from perdure._payloads.errors import PayloadError

# The prefix of this SDK's hints. Hints with another prefix come from another SDK, and are ignored.
_FORMAT = "py1"
PLAIN_HINTS = f"{_FORMAT}[]"
# The prefix of the hints that the server makes for a list of debounced inputs. See `Debounce` in pipeline.proto.
_BATCH = "list"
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
    "Blob": Blob,
}
# The zone of a time whose `tzinfo` is neither a `ZoneInfo` nor an offset of whole minutes.
UNKNOWN_ZONE = "?"

# The shapes of a container's items, run-length encoded: pairs of a shape's index and a count of items in a row.
Runs = tuple[tuple[int, int], ...]


class Shape(NamedTuple):
    # "json", "record" (a model or dataclass), "enum", "mapping", "other", or a key of SEQUENCES or SCALARS.
    kind: str
    # The value's class, if the kind does not imply it: its name, its module and qualified name, and its bases' names.
    name: str = ""
    place: str = ""
    bases: tuple[str, ...] = ()
    # The shapes of a sequence's items, a mapping's values, or a model's extra fields. Empty if all are plain JSON.
    items: Runs = ()
    keys: Runs = ()
    # The names and shape indexes of a record's fields that are not plain JSON. If the class has `bases`, all
    # its fields are listed, so that a reader who expects a base class can tell which fields would be lost.
    fields: tuple[tuple[str, int], ...] = ()
    # The fields of a model that were not set explicitly.
    unset: tuple[str, ...] = ()
    # `kept` fields are those that the class's validators would change, so the reader must keep them as they were
    # sent. `lost` fields can't be restored at all.
    kept: tuple[str, ...] = ()
    lost: tuple[str, ...] = ()
    zone: str = ""
    fold: int = 0


# The shape of a value that its JSON describes fully. It has index 0 in every table.
JSON = Shape("json")
# The kind of a last shape that wraps the whole value, to say that the value already has the annotation's type.
EXACT = "exact"

Table = tuple[Shape, ...]

# The table of a payload that has no hints. Compare it with `is`, because the table of `PLAIN_HINTS` is equal
# to it but means that this SDK sent a plain value.
NO_HINTS: Table = (JSON,)


def cached_if_short(function: Callable[..., T]) -> Callable[..., T]:
    """Cache a function whose first argument is a table or hints.

    A call is cached only if that argument is short, since long ones seldom repeat.
    """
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
    if hints.startswith(f"{_BATCH}["):
        return _from_batch(hints.removeprefix(_BATCH))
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


def _from_batch(pairs_json: str) -> Table:
    """Return the table of a list, given the hints of its items. Each item's table is appended to the list's."""
    try:
        pairs = adapter(list[tuple[pydantic.PositiveInt, str]]).validate_json(pairs_json)
    except ValueError:
        raise PayloadError("its hints are damaged") from None

    table, index_of = [JSON], {}
    for hints in dict.fromkeys(hints for _, hints in pairs):
        of_item = from_hints(hints)[1:] if hints.startswith(_FORMAT) else ()
        table += [_shifted(shape, len(table) - 1) for shape in of_item]
        index_of[hints] = len(table) - 1 if of_item else 0
    return (*table, Shape("list", items=tuple((index_of[hints], count) for count, hints in pairs)))


def _shifted(shape: Shape, offset: int) -> Shape:
    def moved(runs: Runs) -> Runs:
        return tuple((index and index + offset, count) for index, count in runs)

    fields = tuple((name, index and index + offset) for name, index in shape.fields)
    return shape._replace(items=moved(shape.items), keys=moved(shape.keys), fields=fields)


@lru_cache(maxsize=32)
def adapter(annotation: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(annotation)


def marked_exact(table: Table) -> Table:
    """Return the table with a last shape which says that the value already has the annotation's type."""
    return (*table, Shape(EXACT, items=((len(table) - 1, 1),)))


def root_of(table: Table) -> Shape:
    """Return the shape of the whole value, whether or not the table is marked as exact."""
    if (shape := table[-1]).kind == EXACT:
        (shape,) = from_runs(shape.items, 1, table)
    return shape


def to_runs(indexes: list[int]) -> Runs:
    return tuple((index, len(list(run))) for index, run in groupby(indexes)) if any(indexes) else ()


def from_runs(runs: Runs, count: int, table: Table) -> Iterable[Shape]:
    """Return the shapes of `count` items.

    If a validator has changed the number of items, their positions are unknown. They then get a shape only if all
    the items had the same one.
    """
    if sum(length for _, length in runs) == count:
        return chain.from_iterable(repeat(table[index], length) for index, length in runs)
    return repeat(table[runs[0][0]] if len(runs) == 1 else JSON, count)


@lru_cache(maxsize=1024)
def shape_of_type(cls: type) -> Shape:
    """Return the part of a value's shape that follows from its type alone."""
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
    """Return `Page` for the generic model `Page[Item]`, and any other class itself."""
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls
