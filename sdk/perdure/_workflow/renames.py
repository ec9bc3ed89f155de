"""Notices a field that was renamed, whose stored value would give way to the new field's default.

A record then has a key that no field reads, and a field for which it has no key. A sender may have written it
that way from the start, so the workflow keeps a checksum of each such key and field that its code has met. A
replay has met a rename if one record has both a key and a field that are new.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any
from zlib import crc32

from perdure import _limits as limits
from perdure._codec import Codec, Packed
from perdure._payloads.messages import path

if TYPE_CHECKING:
    from perdure._payloads.unmatched import Unmatched


class Renames:
    def __init__(self) -> None:
        # Those of accepted turns, and those with what the code has met since.
        self._accepted: frozenset[int] = frozenset()
        self.checksums: set[int] = set()

    def accept(self, checksums: Iterable[int]) -> None:
        self._accepted = frozenset(checksums)
        self.checksums = set(self._accepted)

    def loss(
        self, source: str, codec: Codec, payload: Packed, value: Any, *, is_replaying: bool
    ) -> str | None:
        """Say what the code lost when it read this payload as `value`. `source` is the same on every replay."""
        for record in codec.unmatched(payload, value):
            ignored = self._new(source, record.path, "key", record.ignored)
            defaulted = self._new(source, record.path, "field", record.defaulted)
            if not is_replaying:
                # At a first reading, only the class that wrote the record can tell what its keys were meant for.
                ignored, defaulted = (record.ignored, record.defaulted) if record.is_same_class else ({}, {})
            if defaulted and (lost := _lost(ignored, defaulted)):
                return _describe(record, lost, list(defaulted))
        return None

    def _new(self, source: str, place: tuple[str, ...], kind: str, values: dict[str, Any]) -> dict[str, Any]:
        """Note these keys or fields, and return those that no accepted turn had met."""
        new = {}
        for name, value in values.items():
            checksum = crc32(ascii((source, place, kind, name)).encode())
            if len(self.checksums) < limits.UNMATCHED_NAMES:
                self.checksums.add(checksum)
            if checksum not in self._accepted:
                new[name] = value
        # Once the list is full, a name that is not in it may have been met all the same.
        return new if len(self._accepted) < limits.UNMATCHED_NAMES else {}


def _lost(ignored: dict[str, Any], defaulted: dict[str, Any]) -> list[str]:
    """A key whose value is a new field's default loses nothing by being renamed to that field."""
    defaults, lost = list(defaulted.values()), []
    for key, value in ignored.items():
        if value in defaults:
            defaults.remove(value)
        else:
            lost.append(key)
    return lost if defaults else []


def _describe(record: "Unmatched", lost: list[str], defaulted: list[str]) -> str:
    def names(found: list[str]) -> str:
        return ", ".join(repr(path("", (*record.path, each)).removeprefix(".")) for each in found[:5])

    return (
        f"no field reads the stored {names(lost)}, while the default is used for {names(defaulted)}. If the field "
        f"was renamed, give it validation_alias={limits.quoted(lost[0])}. Otherwise keep the old field until "
        "the open runs have ended"
    )
