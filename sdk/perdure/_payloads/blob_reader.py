"""A binary file that reads a blob part by part, and checks it against its digest."""

import hashlib
import io
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from perdure._shared import blob_format, limits
from perdure._shared.errors import DataLoss, InvalidRequest

_PARTS_AHEAD = 3


class BlobReader(io.RawIOBase):
    """The digest is checked once every part has been read in order, before the last part is given out."""

    def __init__(self, digest: str, size: int, read_part: Callable[[int], bytes]) -> None:
        self._digest, self._size, self._read_part = digest, size, read_part
        self._count = blob_format.part_count(size)
        self._position = 0
        self._index, self._part = -1, b""
        self._hashed, self._hashed_parts = hashlib.sha256(), 0
        self._threads = ThreadPoolExecutor(_PARTS_AHEAD, thread_name_prefix="perdure-blob")
        self._ahead: dict[int, Future[bytes]] = {}
        self._load(0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(f"cannot seek to {position}, which is before the blob's start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        whole = io.BytesIO()
        while whole.write(self._next(limits.BLOB_PART_BYTES)):
            pass
        return whole.getvalue()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._ahead, self._part = {}, b""
        super().close()

    def _next(self, most: int) -> memoryview:
        if self._position >= self._size:
            return memoryview(b"")
        index, start = divmod(self._position, limits.BLOB_PART_BYTES)
        if index != self._index:
            self._load(index)
        data = memoryview(self._part)[start : start + most]
        self._position += len(data)
        return data

    def _load(self, index: int) -> None:
        fetching, is_in_order = self._ahead.get(index), index == self._index + 1 and index > 0
        following = range(index + 1, min(index + 1 + _PARTS_AHEAD, self._count)) if is_in_order else ()
        self._ahead = {
            each: self._ahead.get(each) or self._threads.submit(self._read_part, each) for each in following
        }
        data = fetching.result() if fetching else self._read_part(index)

        if index == self._hashed_parts:
            self._hashed.update(data)
            self._hashed_parts += 1
        if len(data) != blob_format.part_size(self._size, index):
            raise InvalidRequest(
                f"blob {self._digest} does not have the size {self._size} that its reference gives"
            )
        if self._hashed_parts == self._count and f"sha256:{self._hashed.hexdigest()}" != self._digest:
            raise DataLoss(
                f"the {self._size} bytes that were read do not have the digest of blob {self._digest}"
            )
        self._index, self._part = index, data
