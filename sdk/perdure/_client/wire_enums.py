"""Reads the protocol's enum values, including those that only a newer server knows."""

from typing import Any, TypeVar

from perdure._shared.enums import OpenEnum

Member = TypeVar("Member", bound=OpenEnum)


def name_of(wire_enum: Any, number: int) -> str:
    """Return a value's name without its enum's prefix, such as "RUNNING". An unknown value is "UNKNOWN_n"."""
    values = wire_enum.DESCRIPTOR.values_by_number
    if not number or number not in values:
        return f"UNKNOWN_{number}"
    # Value 0 of every enum is named with the prefix and "UNSPECIFIED".
    name: str = values[number].name.removeprefix(values[0].name.removesuffix("UNSPECIFIED"))
    return name


def member_of(enum: type[Member], wire_enum: Any, number: int) -> Member:
    """Return the member of `enum` that a value stands for, or its "UNKNOWN_n" value if it has no such member."""
    return enum.__members__.get(name_of(wire_enum, number)) or enum(f"UNKNOWN_{number}")
