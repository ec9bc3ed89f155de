"""Tells whether a record that does not match its class has lost a value, as it does after a field was renamed."""

from typing import TYPE_CHECKING, Any

from perdure._payloads.errors import path
from perdure._shared import truncation

if TYPE_CHECKING:
    from perdure._payloads.decode.unmatched import Unmatched


def lost_keys(ignored: dict[str, Any], defaulted: dict[str, Any]) -> list[str]:
    """Return the ignored keys whose values are lost. A value that equals a new field's default is not lost."""
    defaults, lost = list(defaulted.values()), []
    for key, value in ignored.items():
        if value in defaults:
            defaults.remove(value)
        else:
            lost.append(key)
    return lost if defaults else []


def describe(record: "Unmatched", lost: list[str], defaulted: list[str], otherwise: str) -> str:
    def names(found: list[str]) -> str:
        return ", ".join(repr(path("", (*record.path, each)).removeprefix(".")) for each in found[:5])

    return (
        f"no field reads the stored {names(lost)}, while the default is used for {names(defaulted)}. If the field "
        f"was renamed, give it validation_alias={truncation.quoted(lost[0])}. Otherwise {otherwise}"
    )
