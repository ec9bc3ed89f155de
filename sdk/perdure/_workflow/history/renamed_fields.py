"""Notices a field that was renamed, whose stored value would give way to the new field's default.

A record then has a key that no field reads, and a field for which it has no key. A sender may have written it
that way from the start, so the workflow keeps a checksum of each such key and field that its code has met. A
replay has met a rename if one record has both a key and a field that are new.

Payloads can have any number of different keys, and come from any number of sources. So past a few hundred names,
the workflow keeps what each class declares instead, which only the code can add to. An ignored key is then new if
its class used to read it.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any
from zlib import crc32

from perdure._payloads.codec import Codec, Packed
from perdure._payloads.errors import path
from perdure._shared import limits, truncation

if TYPE_CHECKING:
    from perdure._payloads.decode.unmatched import Unmatched

# How many checksums may be those of names. These are even, and those of classes are odd.
_MAX_NAMES = 256


class RenamedFields:
    def __init__(self) -> None:
        self._accepted: frozenset[int] = frozenset()
        # The names that accepted turns have met, and that the code has met since.
        self._names: set[int] = set()
        # These describe the present code alone, so none is taken over from an accepted turn.
        self._classes: set[int] = set()

    @property
    def checksums(self) -> set[int]:
        return self._names | self._classes

    def accept(self, checksums: Iterable[int]) -> None:
        self._accepted = frozenset(checksums)
        self._names = {each for each in self._accepted if each % 2 == 0}

    def loss(
        self, source: str, codec: Codec, payload: Packed, value: Any, *, is_replaying: bool
    ) -> str | None:
        """Say what the code lost when it read this payload as `value`. `source` is the same on every replay."""
        for record in codec.unmatched(payload, value):
            ignored = self._new(source, record, "key", record.ignored)
            defaulted = self._new(source, record, "field", record.defaulted)
            if not is_replaying:
                # At a first reading, only the class that wrote the record can tell what its keys were meant for.
                ignored, defaulted = (record.ignored, record.defaulted) if record.is_same_class else ({}, {})
            if defaulted and (lost := _lost(ignored, defaulted)):
                return _describe(record, lost, list(defaulted))
        return None

    def _new(self, source: str, record: "Unmatched", kind: str, values: dict[str, Any]) -> dict[str, Any]:
        """Note these keys or fields, and return those that no accepted turn had met."""
        new, unlisted = {}, {}
        for name, value in values.items():
            checksum = _checksum(source, record.path, kind, name) & ~1
            if len(self._names) < _MAX_NAMES:
                self._names.add(checksum)
            if checksum not in self._names:
                unlisted[name] = value
            elif checksum not in self._accepted:
                new[name] = value
        return new | self._new_to_class(record, kind, unlisted) if unlisted else new

    def _new_to_class(self, record: "Unmatched", kind: str, values: dict[str, Any]) -> dict[str, Any]:
        """The same, for keys or fields that the list of names has no room for."""

        def checksum(*parts: str) -> int:
            return _checksum(record.class_name, *parts) | 1

        noted = {checksum(), *(checksum("key", key) for key in record.own_keys)}
        noted.update(checksum("field", name) for name in record.defaulted)
        if len(self._classes) + len(noted - self._classes) <= limits.UNMATCHED_NAMES - _MAX_NAMES:
            self._classes |= noted

        # If the class is unknown, any of them may be new.
        if checksum() not in self._accepted:
            return values
        if kind == "key":
            return {key: value for key, value in values.items() if checksum(kind, key) in self._accepted}
        return {name: value for name, value in values.items() if checksum(kind, name) not in self._accepted}


def _checksum(*parts: object) -> int:
    return crc32(ascii(parts).encode())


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
        f"was renamed, give it validation_alias={truncation.quoted(lost[0])}. Otherwise keep the old field until "
        "the open runs have ended"
    )
