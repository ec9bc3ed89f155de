"""Keeps objects as files in a folder."""

import errno
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO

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
        target = self._place_for(name, len(data))
        with tempfile.NamedTemporaryFile(dir=target.parent, prefix=".", delete=False) as file:
            _fill(file, data)
        try:
            Path(file.name).replace(target)
        except OSError:
            Path(file.name).unlink(missing_ok=True)
            raise

    def put_if_absent(self, name: str, data: bytes) -> None:
        """Another process may briefly see the file empty. A hard link would avoid that, but many shares have none."""
        with suppress(FileExistsError), self._place_for(name, len(data)).open("xb") as file:
            _fill(file, data)

    def _place_for(self, name: str, size: int) -> Path:
        """Make the object's folder, check that there is room, and return the object's path."""
        with suppress(FileExistsError):
            self._path.mkdir(mode=0o700, parents=True)
            sync_folder(self._path.parent)
        self.check_room(size)

        target = self._path / name
        with suppress(FileExistsError):
            target.parent.mkdir(mode=0o700)
        return target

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


def _fill(file: IO[bytes], data: bytes) -> None:
    """Write a new file's content to disk, or else delete the file."""
    try:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    except OSError:
        Path(file.name).unlink(missing_ok=True)
        raise


def sync_folder(folder: Path) -> None:
    """Put the folder's list of files on disk."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
