"""Scans a request's bytes before they are parsed, for two things that the protobuf library does not report.

The first is how much memory parsing will take. An empty stage is 2 bytes on the wire and about 200 in memory,
so a message's length says little about its cost, and the library has no limit of its own.

The second is whether the request has fields or enum values that this release does not know. The library
accepts those silently, so a newer caller's option would be ignored. See `unknown_fields.py` for what is done
about them.
"""

import asyncio
from collections import Counter
from functools import cache
from typing import Any, NamedTuple, TypeVar

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message

from perdure._shared import limits, versions
from perdure._shared.errors import InvalidRequest

Parsed = TypeVar("Parsed", bound=Message)

# A field with one of these numbers is advice, which a server that does not know the field may ignore.
_IGNORABLE_NUMBERS = range(1000, 2000)
# This enum field may have any value. An unknown level is stored as INFO, since a log line must not fail its stage.
_LOG_LINE_LEVEL = "perdure.v1.LogLine.level"

# How many bytes the library allocates for each kind of thing, rounded up a little.
_FIELD, _MAP_ENTRY, _MESSAGE, _MESSAGE_PER_FIELD, _PACKED_BYTE = 24, 200, 32, 9, 16

# The most memory that a byte of a message can take, as when the message is a list of empty stages.
MOST_OVERHEAD_PER_BYTE = 128

# Scanning this many fields blocks the event loop for about a millisecond.
_FIELDS_BETWEEN_YIELDS = 3_000

_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5
_WIRE_TYPES = {
    FieldDescriptor.TYPE_DOUBLE: _FIXED_64,
    FieldDescriptor.TYPE_FIXED64: _FIXED_64,
    FieldDescriptor.TYPE_SFIXED64: _FIXED_64,
    FieldDescriptor.TYPE_FLOAT: _FIXED_32,
    FieldDescriptor.TYPE_FIXED32: _FIXED_32,
    FieldDescriptor.TYPE_SFIXED32: _FIXED_32,
}


class Item(NamedTuple):
    """One message directly inside a request, such as `results[3]`. An empty field name means the request itself."""

    field: str
    position: int


class Scan(NamedTuple):
    # The memory that parsing takes beyond the length of the data.
    overhead: int
    # An error message for each item that contains an unknown field or enum value, at any depth. The message names
    # the first such field.
    unknown: dict[Item, str]


class _Field(NamedTuple):
    name: str
    cost: int
    cost_per_byte: int = 0
    # The descriptor of the field's message type, if the fields of that message must be scanned too.
    inner: Any = None
    # The known values, if the field is an enum. Each value is below 128, and so is a single byte on the wire.
    enum_values: bytes = b""


_WHOLE_REQUEST = Item("", 0)


async def scan(kind: type[Message], data: bytes, max_overhead: int) -> Scan:
    """Scan a serialized message. The scan stops early once the overhead is over `max_overhead`."""
    try:
        return await _walk(kind.DESCRIPTOR, data, max_overhead)
    except (IndexError, DecodeError):
        raise _invalid(kind) from None


def parse(kind: type[Parsed], data: bytes) -> Parsed:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise _invalid(kind) from None


def parse_if_known(kind: type[Parsed], data: bytes) -> Parsed | None:
    """Parse a message without a scan. Return None if it has an unknown field. Unknown enum values go unnoticed."""
    message = parse(kind, data)
    size = message.ByteSize()
    message.DiscardUnknownFields()
    return message if message.ByteSize() == size else None


def _invalid(kind: type[Message]) -> InvalidRequest:
    return InvalidRequest(f"the request is not a valid {kind.DESCRIPTOR.full_name}")


async def _walk(message: Any, data: bytes, max_overhead: int) -> Scan:
    """Visit every field of the serialized message, without building any objects for them.

    This runs for every request, so for speed it is a single loop with no recursion.
    """
    fields, end = _fields_by_tag(message), len(data)
    enclosing: list[tuple[Any, dict[int, _Field], int]] = []
    # The field name of each message found so far directly inside the request, such as "results". Whenever the scan
    # is in a nested message, it is within the last of these.
    items: list[str] = []
    unknown = _UnknownFields(items)
    at = overhead = 0

    while overhead <= max_overhead:
        for _ in range(_FIELDS_BETWEEN_YIELDS):
            while at >= end:
                if not enclosing:
                    return Scan(overhead, unknown.by_item)
                message, fields, end = enclosing.pop()

            # Nearly every tag and length is a single byte.
            tag, at = (data[at], at + 1) if data[at] < 0x80 else _varint(data, at)
            if tag & 7 == _DELIMITED:
                length, at = (data[at], at + 1) if data[at] < 0x80 else _varint(data, at)
                after = at + length
            else:
                length, after = 0, _skip(data, at, tag & 7)
            if after > end:
                raise DecodeError

            if (field := fields.get(tag)) is None:
                if tag >> 3 not in _IGNORABLE_NUMBERS:
                    unknown.add(
                        f"{message.full_name} has the field number {tag >> 3}", is_nested=bool(enclosing)
                    )
                overhead, at = overhead + _FIELD, after
                continue

            name, cost, cost_per_byte, inner, enum_values = field
            overhead += cost + cost_per_byte * length
            if inner is not None:
                if not enclosing:
                    items.append(name)
                enclosing.append((message, fields, end))
                message, fields, end = inner, _fields_by_tag(inner), after
                continue

            if enum_values and (rest := data[at:after].lstrip(enum_values)):
                what = f"{message.full_name}.{name} (field number {tag >> 3}) has the value {_varint(rest, 0)[0]}"
                unknown.add(what, is_nested=bool(enclosing))
            at = after
        await asyncio.sleep(0)
    return Scan(overhead, unknown.by_item)


class _UnknownFields:
    """Collects the unknown fields that a scan finds, by the item that each is in."""

    def __init__(self, items: list[str]) -> None:
        self.by_item: dict[Item, str] = {}
        self._items = items
        self._counts: Counter[str] | None = None
        self._counted = 0

    def add(self, what: str, *, is_nested: bool) -> None:
        item = _WHOLE_REQUEST
        # A valid request has at most `LEASES_PER_CALL` items. Once more than that have unknown fields, blame the
        # request as a whole, which keeps `by_item` small.
        if is_nested and len(self.by_item) <= limits.LEASES_PER_CALL:
            self._counts = self._counts or Counter()
            self._counts.update(self._items[self._counted :])
            self._counted = len(self._items)
            item = Item(self._items[-1], self._counts[self._items[-1]] - 1)

        if item not in self.by_item:
            self.by_item[item] = (
                f"{what}, which this server (release {versions.RELEASE}, protocol {versions.PROTOCOL}) "
                "does not know; upgrade the server"
            )


def _skip(data: bytes, at: int, wire_type: int) -> int:
    """Return the position after the number that starts at this position."""
    if wire_type == _VARINT:
        return at + 1 if data[at] < 0x80 else _varint(data, at)[1]
    if wire_type == _FIXED_64:
        return at + 8
    if wire_type == _FIXED_32:
        return at + 4
    # The other wire types are groups, which proto3 does not have.
    raise DecodeError


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the varint that starts at this position, and the position after it."""
    number = 0
    for shift in range(0, 70, 7):
        number |= (data[at] & 0x7F) << shift
        at += 1
        if data[at - 1] < 0x80:
            return number, at
    raise DecodeError


@cache
def _fields_by_tag(message: Descriptor) -> dict[int, _Field]:
    """Return the message's fields by tag, which combines a field's number and its wire type.

    A known number with the wrong wire type is therefore not found. The protobuf library treats it as unknown too.
    """
    return {
        field.number << 3 | wire_type: _describe(field)
        for field in message.fields
        for wire_type in _wire_types(field)
    }


def _wire_types(field: FieldDescriptor) -> list[int]:
    if not _is_number(field):
        return [_DELIMITED]
    # A list of numbers may come one by one, or packed into one delimited field.
    return [_WIRE_TYPES.get(field.type, _VARINT), *([_DELIMITED] if field.is_repeated else [])]


def _is_number(field: FieldDescriptor) -> bool:
    return field.type not in (field.TYPE_STRING, field.TYPE_BYTES, field.TYPE_MESSAGE)


def _describe(field: FieldDescriptor) -> _Field:
    if (inner := field.message_type) is None:
        enum = None if field.full_name == _LOG_LINE_LEVEL else field.enum_type
        enum_values = bytes(list(enum.values_by_number)) if enum else b""
        assert enum_values.isascii()
        return _Field(field.name, _FIELD, _PACKED_BYTE if _is_number(field) else 0, enum_values=enum_values)
    if inner.GetOptions().map_entry:
        return _Field(
            field.name, _MAP_ENTRY, inner=inner if inner.fields_by_name["value"].message_type else None
        )
    return _Field(field.name, _MESSAGE + _MESSAGE_PER_FIELD * len(inner.fields), inner=inner)
