"""Keeps objects as files in a folder."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from perdure._shared.limits import MIB

# Blobs never take the last of a disk, since the database may need it. A small disk keeps a twentieth.
_RESERVED_BYTES = 512 * MIB


class Folder:
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path.absolute()

    def get(self, name: str) -> bytes | None:
        try:
            return (self._path / name).read_bytes()
        except FileNotFoundError:
            return None

    def put(self, name: str, data: bytes) -> None:
        with self._written_beside(name, data) as written:
            written.replace(self._path / name)

    def put_if_absent(self, name: str, data: bytes) -> None:
        with self._written_beside(name, data) as written, suppress(FileExistsError):
            (self._path / name).hardlink_to(written)

    @contextmanager
    def _written_beside(self, name: str, data: bytes) -> Iterator[Path]:
        """Write the data to disk, in a temporary file in the object's folder."""
        with suppress(FileExistsError):
            self._path.mkdir(mode=0o700, parents=True)
            sync_folder(self._path.parent)
        self.check_room(len(data))

        target = self._path / name
        with suppress(FileExistsError):
            target.parent.mkdir(mode=0o700)
        with tempfile.NamedTemporaryFile(dir=target.parent, prefix=".", delete=False) as file:
            try:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
                yield Path(file.name)
            finally:
                Path(file.name).unlink(missing_ok=True)

    def sync(self, folder: str) -> None:
        sync_folder(self._path / folder)
        sync_folder(self._path)

    def delete_folder(self, folder: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self._path / folder)
            sync_folder(self._path)

    def check_room(self, size: int) -> None:
        total, _, free = shutil.disk_usage(self._path)
        if free - size < min(_RESERVED_BYTES, total // 20):
            raise OSError(errno.ENOSPC, f"its disk is too full, with {free // MIB} MiB free")


def sync_folder(folder: Path) -> None:
    """Put the folder's list of files on disk."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
