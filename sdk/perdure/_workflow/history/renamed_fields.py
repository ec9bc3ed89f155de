"""Detects that a field was renamed, which would silently replace its stored value with the new field's default.

After a rename, a stored record (a model or dataclass) has a key that no field reads, and lacks a key for some
field. But a sender may have written the record that way from the start. So each turn stores a checksum of the
name of every unread key and every defaulted field that the code has met. A replay has found a rename if one
record has both an unread key and a defaulted field whose checksums were not stored.

Payloads can have any number of different keys. So after a few hundred names, the workflow stores what each class
declares instead, which grows only with the code. An ignored key then counts as new if its class used to read it.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any
from zlib import crc32

from perdure._payloads import renames
from perdure._payloads.codec import Codec, Packed
from perdure._shared import limits

if TYPE_CHECKING:
    from perdure._payloads.decode.unmatched import Unmatched

# The most checksums of individual key and field names to store. Beyond this, classes are described instead. A
# name's checksum is made even, and a class's is made odd, so that the two kinds can be told apart.
_MAX_NAMES = 256


class RenamedFields:
    def __init__(self) -> None:
        # The checksums that the last accepted turn stored.
        self._accepted: frozenset[int] = frozenset()
        # The checksums of unread keys and defaulted fields: those that earlier turns stored, and those met since.
        self._names: set[int] = set()
        # The checksums of the keys and fields that classes declare. These must describe the present code, so
        # they are not copied from `_accepted`.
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
        """Describe what the code lost when it read `payload` as `value`, or return None if it lost nothing.

        `source` says where the payload came from, and must be the same on every replay.
        """
        for record in codec.unmatched(payload, value):
            ignored = self._new(source, record, "key", record.ignored)
            defaulted = self._new(source, record, "field", record.defaulted)
            if not is_replaying:
                # A payload that is read for the first time has no stored checksums to compare with. It shows
                # a rename only if a version of the same class wrote the record, so that every key was once a field.
                ignored, defaulted = (record.ignored, record.defaulted) if record.is_same_class else ({}, {})
            if defaulted and (lost := renames.lost_keys(ignored, defaulted)):
                return renames.describe(
                    record,
                    lost,
                    list(defaulted),
                    otherwise="keep the old field until the open runs have ended",
                )
        return None

    def _new(self, source: str, record: "Unmatched", kind: str, values: dict[str, Any]) -> dict[str, Any]:
        """Record these keys or fields, and return those that no accepted turn had met."""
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
        """Return which of these keys or fields are new, for names that there is no room to store one by one.

        This compares with what the record's class declared in the last accepted turn. A key is new if the
        class used to read it, and a field is new if it was not defaulted then.
        """

        def checksum(*parts: str) -> int:
            return _checksum(record.class_name, *parts) | 1

        noted = {checksum(), *(checksum("key", key) for key in record.own_keys)}
        noted.update(checksum("field", name) for name in record.defaulted)
        if len(self._classes) + len(noted - self._classes) <= limits.UNMATCHED_NAMES - _MAX_NAMES:
            self._classes |= noted

        # If no accepted turn has met the class, any of the names may be new.
        if checksum() not in self._accepted:
            return values
        if kind == "key":
            return {key: value for key, value in values.items() if checksum(kind, key) in self._accepted}
        return {name: value for name, value in values.items() if checksum(kind, name) not in self._accepted}


def _checksum(*parts: object) -> int:
    return crc32(ascii(parts).encode())
