"""Parses what callers send, after finding out how much memory that will take.

An empty stage is 2 bytes on the wire and about 200 in memory, so a message's length says little about its
cost, and the protobuf library has no limit of its own.
"""

import asyncio
from functools import cache
from typing import Any, NamedTuple, TypeVar

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message

from perdure._shared.errors import InvalidRequest

Parsed = TypeVar("Parsed", bound=Message)

# What the library allocates, in bytes, a little rounded up.
_FIELD, _MAP_ENTRY, _MESSAGE, _MESSAGE_PER_FIELD, _PACKED_BYTE = 24, 200, 32, 9, 16

# Measuring this many fields holds the event loop for about a millisecond.
_FIELDS_PER_TURN = 3_000

_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5


class _Field(NamedTuple):
    cost: int
    cost_per_byte: int = 0
    # The type of a message whose own fields must be measured too.
    inner: Any = None


_PLAIN = _Field(_FIELD)


async def overhead_of(kind: type[Message], data: bytes, most: int) -> int:
    """The memory that parsing takes beyond the data's own length. Measuring stops once that is over `most`."""
    try:
        return await _walk(kind.DESCRIPTOR, data, most)
    except (IndexError, DecodeError):
        raise _invalid(kind) from None


def parse(kind: type[Parsed], data: bytes) -> Parsed:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise _invalid(kind) from None


def _invalid(kind: type[Message]) -> InvalidRequest:
    return InvalidRequest(f"the request is not a valid {kind.DESCRIPTOR.full_name}")


async def _walk(descriptor: Any, data: bytes, most: int) -> int:
    """Add up the cost of each field in the wire format, without building any."""
    fields, end = _fields_of(descriptor), len(data)
    enclosing: list[tuple[dict[int, _Field], int]] = []
    at = overhead = 0

    while overhead <= most:
        for _ in range(_FIELDS_PER_TURN):
            while at >= end:
                if not enclosing:
                    return overhead
                fields, end = enclosing.pop()

            # Nearly every tag and length is a single byte.
            tag, at = (data[at], at + 1) if data[at] < 0x80 else _varint(data, at)
            wire_type = tag & 7
            if wire_type != _DELIMITED:
                overhead += _FIELD
                at = _skip(data, at, wire_type)
                continue

            length, at = (data[at], at + 1) if data[at] < 0x80 else _varint(data, at)
            cost, cost_per_byte, inner = fields.get(tag >> 3, _PLAIN)
            overhead += cost + cost_per_byte * length
            if at + length > end:
                raise DecodeError
            if inner is None:
                at += length
            else:
                enclosing.append((fields, end))
                fields, end = _fields_of(inner), at + length
        await asyncio.sleep(0)
    return overhead


def _skip(data: bytes, at: int, wire_type: int) -> int:
    if wire_type == _VARINT:
        return _varint(data, at)[1]
    if wire_type == _FIXED_64:
        return at + 8
    if wire_type == _FIXED_32:
        return at + 4
    # The other wire types are groups, which proto3 does not have.
    raise DecodeError


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number at this position, and the position after it."""
    number = 0
    for shift in range(0, 70, 7):
        number |= (data[at] & 0x7F) << shift
        at += 1
        if data[at - 1] < 0x80:
            return number, at
    raise DecodeError


@cache
def _fields_of(descriptor: Descriptor) -> dict[int, _Field]:
    return {field.number: _describe(field) for field in descriptor.fields}


def _describe(field: FieldDescriptor) -> _Field:
    if (inner := field.message_type) is None:
        is_number = field.type not in (field.TYPE_STRING, field.TYPE_BYTES)
        return _Field(_FIELD, _PACKED_BYTE if is_number else 0)
    if inner.GetOptions().map_entry:
        return _Field(_MAP_ENTRY, inner=inner if inner.fields_by_name["value"].message_type else None)
    return _Field(_MESSAGE + _MESSAGE_PER_FIELD * len(inner.fields), inner=inner)
