"""How far a reader has come in a stream. Readers get it as opaque text, and pass it back."""

import re
from collections.abc import Iterable
from typing import NamedTuple, Self

from perdure._shared.errors import InvalidRequest
from perdure_server.core.changes import Chunk

_TEXT = re.compile(r"[0-9]{1,18}(\.[0-9]{1,18}){5}")
_MODULUS = 2**53 - 1


class Cursor(NamedTuple):
    # The reader has passed all chunks and resets up to this offset.
    offset: int
    # When the row at `offset` was stored, in microseconds, or 0 if that is not known. If the row is gone or has another
    # time, the database has gone back, and has reused offsets.
    stored_at: int = 0
    # The run's `stream_checksum` when the reader last found nothing more to read, plus 1, or 0 if there may be more.
    idle_at: int = 0
    # The offset after which the reader began, and the run's `last_offset` at its first read, plus 1. The reader has
    # none of the chunks between the two that were void by then.
    began_after: int = 0
    began_at: int = 0
    # Not 0 if the next chunk is being held back, since it may end in the first part of a secret.
    # The value is a `Hold` of `masking/streams.py`.
    is_held: int = 0

    @classmethod
    def of(cls, text: str, after: int) -> Self:
        if not text:
            if not 0 <= after < 10**18:
                raise InvalidRequest(f"after must be the offset of a chunk, or 0, not {after}")
            return cls(after, began_after=after)
        if not _TEXT.fullmatch(text):
            raise InvalidRequest("cursor must be empty, or come from the previous reply")
        return cls(*map(int, text.split(".")))

    def __str__(self) -> str:
        return ".".join(map(str, self))

    def is_idle_at(self, checksum: int) -> bool:
        return self.idle_at == checksum + 1

    def is_at(self, row: Chunk | None) -> bool:
        return row is not None and (row.offset, _micros(row)) == (self.offset, self.stored_at)

    def past(self, row: Chunk) -> Self:
        return self._replace(offset=row.offset, stored_at=_micros(row))

    def idle(self, checksum: int) -> Self:
        return self._replace(idle_at=checksum + 1)


def checksum_with(checksum: int, rows: Iterable[Chunk]) -> int:
    """Return what a run's `stream_checksum` becomes when these rows are added."""
    return (checksum + sum(map(_micros, rows))) % _MODULUS


def checksum_without(checksum: int, rows: Iterable[Chunk]) -> int:
    return (checksum - checksum_with(0, rows)) % _MODULUS


def _micros(row: Chunk) -> int:
    return round(row.time * 1e6)
