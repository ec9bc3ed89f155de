"""The content of a blob that was made in this process, which stays here until it has been uploaded."""

import hashlib
import io
import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any
from weakref import WeakSet, WeakValueDictionary

from perdure._shared import blob_format, limits, validation
from perdure._shared.errors import InvalidRequest
from perdure._shared.truncation import quoted

_PART = limits.BLOB_PART_BYTES
_MOST_TRIED = 32


class Source:
    """Reads the parts of one blob. It lives for as long as a `Blob`, a `Stage` or a `Pipeline` needs it."""

    def __init__(self, digest: str, size: int, read_part: Callable[[int], bytes]) -> None:
        self.digest, self.size, self.read_part = digest, size, read_part
        # The live sources with this content, this one among them.
        self.alike: WeakSet[Source] | None = None


_by_digest: WeakValueDictionary[str, WeakSet[Source]] = WeakValueDictionary()
_lock = threading.Lock()


def find(digest: str) -> Source | None:
    """Return a source for a digest. A request does not say which of several equal files it meant, so any will do."""
    with _lock:
        if not (alike := list(islice(_by_digest.get(digest, ()), _MOST_TRIED))):
            return None

    def read_part(index: int) -> bytes:
        for each in alike[1:]:
            with suppress(InvalidRequest):
                return each.read_part(index)
        return alike[0].read_part(index)

    return Source(digest, alike[0].size, read_part)


def named_in(message: Any) -> list[Source]:
    """Return the sources of the blobs that a protobuf message refers to, as far as this process has them."""
    if not _by_digest:
        return []
    return list(filter(None, map(find, sorted(blob_format.digests_in_request(message.SerializeToString())))))


def of(content: Any) -> Source:
    made = _read(content)
    with _lock:
        made.alike = _by_digest.setdefault(made.digest, WeakSet())
        made.alike.add(made)
    return made


def _read(content: Any) -> Source:
    if isinstance(content, bytes | bytearray | memoryview):
        data = bytes(content)
        return Source(*_measure(io.BytesIO(data)), lambda index: data[index * _PART : (index + 1) * _PART])
    if isinstance(content, str) and not os.path.exists(content):
        raise FileNotFoundError(
            f"Blob.of takes a string as a path, and there is no file {quoted(content)}; for text, pass text.encode()"
        )
    if isinstance(content, str | os.PathLike):
        with open(content, "rb") as file:
            return _of_file(Path(content).absolute(), file) if os.path.isfile(content) else _copy_of(file)
    if isinstance(content, io.TextIOBase):
        raise InvalidRequest("Blob.of needs a file that was opened in binary mode, with 'rb'")
    if not callable(getattr(content, "read", None)):
        raise InvalidRequest(f"Blob.of takes a path, bytes or a binary file, not {type(content).__name__}")
    return _copy_of(content)


def _of_file(path: Path, file: IO[bytes]) -> Source:
    validation.check_size(os.fstat(file.fileno()).st_size, limits.BLOB_BYTES, f"the file {path}")
    # Each part's checksum lets a change be refused as soon as it is met, with the file's name.
    checksums: list[int] = []
    digest, size = _measure(file, lambda data: checksums.append(zlib.crc32(data)))
    checksums.append(zlib.crc32(b""))

    def read_part(index: int) -> bytes:
        try:
            with path.open("rb") as again:
                data = os.pread(again.fileno(), _PART, index * _PART)[: blob_format.part_size(size, index)]
        except OSError as error:
            raise InvalidRequest(
                f"the file {path} can no longer be read for its Blob: {error.strerror}. Outside a handler's "
                "own thread, Blob.of reads a path again when the blob is sent, but copies an open file at once"
            ) from None
        if zlib.crc32(data) != checksums[index]:
            raise InvalidRequest(f"the file {path} has been cut short or altered since Blob.of read it")
        return data

    return Source(digest, size, read_part)


def _copy_of(file: IO[bytes]) -> Source:
    """Copy what is left of a file, which its owner is free to close afterwards."""
    copy, lock = tempfile.SpooledTemporaryFile(_PART), threading.Lock()  # noqa: SIM115 (it lives as long as the source)

    def read_part(index: int) -> bytes:
        with lock:
            copy.seek(index * _PART)
            return copy.read(_PART)

    weakref.finalize(read_part, copy.close)
    return Source(*_measure(file, copy.write), read_part)


def _measure(file: IO[bytes], on_read: Callable[[bytes], object] = len) -> tuple[str, int]:
    hashed, size = hashlib.sha256(), 0
    while (data := file.read(_PART)) != b"":
        if not isinstance(data, bytes | bytearray | memoryview):
            raise InvalidRequest(
                f"Blob.of needs a file whose read() gives bytes, but it gave {type(data).__name__}"
            )
        validation.check_size(size := size + len(data), limits.BLOB_BYTES, "the blob, so far,")
        hashed.update(data)
        on_read(bytes(data))
    return f"sha256:{hashed.hexdigest()}", size
