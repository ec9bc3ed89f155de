"""Stores the parts of blobs, each as one object under the id of its blob.

Parts are always encrypted, with AES-256-GCM and a key that only the blob's row has. So an altered part is noticed
before any of it is served, and a rekey has only the rows to rewrite.
"""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Protocol

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from perdure._shared.errors import DataLoss, InvalidRequest, Overloaded
from perdure._shared.extras import missing_extra
from perdure_server.store.blobs.folder import Folder
from perdure_server.store.queries.blobs import BlobRow

# The name of the object that holds the store's id.
ID_OBJECT = "store-id"
_NONCE_BYTES = 12


class Objects(Protocol):
    """A place for named byte strings. Every method blocks, and raises `OSError` if it fails."""

    name: str

    def get(self, name: str) -> bytes | None: ...

    def put(self, name: str, data: bytes) -> None: ...

    def put_if_absent(self, name: str, data: bytes) -> None:
        """Put the object unless it exists. Of several processes that try this at once, only one succeeds."""

    def sync(self, folder: str) -> None:
        """Make durable the objects that were put in this folder."""

    def delete_folder(self, folder: str) -> None: ...

    def check_room(self, size: int) -> None: ...


class BlobStore:
    """Every method blocks. A failure is an `Overloaded`, since `Unavailable` makes a client drop its connection."""

    def __init__(self, objects: Objects) -> None:
        self.name = objects.name
        self._objects = objects

    @cached_property
    def id(self) -> str:
        """A random id that the store gets when it is first used. It tells whether two servers have the same store."""
        if stored := self.stored_id():
            return stored
        with self._failures():
            self._objects.put_if_absent(ID_OBJECT, secrets.token_hex(8).encode())
        self.sync("")
        if not (stored := self.stored_id()):
            raise Overloaded(
                f"the file {ID_OBJECT!r} in the server's blob store {self.name} is empty; if it stays so, delete it"
            )
        return stored

    def stored_id(self) -> str:
        return (self.get(ID_OBJECT) or b"").decode(errors="replace").strip()

    def write_part(self, blob: BlobRow, index: int, data: bytes) -> None:
        nonce = os.urandom(_NONCE_BYTES)
        self.put(part_name(blob.id, index), nonce + _aead(blob).encrypt(nonce, data, _place(blob, index)))

    def read_part(self, blob: BlobRow, index: int) -> bytes:
        """Return a part's content, or raise `DataLoss`."""
        problem = "is missing"
        if (stored := self.get(part_name(blob.id, index))) is not None:
            try:
                return _aead(blob).decrypt(
                    stored[:_NONCE_BYTES], memoryview(stored)[_NONCE_BYTES:], _place(blob, index)
                )
            except (InvalidTag, ValueError):
                problem = "has been altered or damaged"
        raise DataLoss(f"part {index} of blob {blob.digest} {problem} in the server's blob store")

    def get(self, name: str) -> bytes | None:
        with self._failures():
            return self._objects.get(name)

    def put(self, name: str, data: bytes) -> None:
        with self._failures():
            self._objects.put(name, data)

    def sync(self, blob_id: str) -> None:
        with self._failures():
            self._objects.sync(blob_id)

    def delete(self, blob_id: str) -> None:
        with self._failures():
            self._objects.delete_folder(blob_id)

    def check_room(self, size: int) -> None:
        with self._failures():
            self._objects.check_room(size)

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Overloaded(
                f"the server cannot use its blob store {self.name}: {error.strerror or error}"
            ) from None


def open_store(location: str | None, database_file: Path | None) -> BlobStore | None:
    """Return the store that `--blobs` names, or else a SQLite database's own folder. The store is not touched yet."""
    if not location:
        return BlobStore(Folder(default_folder(database_file))) if database_file else None

    scheme, has_scheme, rest = location.partition("://")
    if not has_scheme or scheme == "file":
        if (folder := Path(rest or location).expanduser()).exists() and not folder.is_dir():
            raise InvalidRequest(f"--blobs names {folder}, which is not a folder")
        return BlobStore(Folder(folder))
    if scheme != "s3" or not rest.strip("/") or any(each in rest for each in "@?:"):
        raise InvalidRequest(
            "--blobs takes a folder or s3://BUCKET/PREFIX; give the endpoint and the credentials in AWS_ENDPOINT_URL, "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    try:
        from perdure_server.store.blobs.bucket import Bucket

        return BlobStore(Bucket(location))
    except ImportError:
        raise InvalidRequest(missing_extra("s3", "a blob store in S3")) from None
    except OSError as error:
        raise InvalidRequest(f"cannot use {location} as the blob store: {error}") from None


def default_folder(database_file: Path) -> Path:
    return Path(f"{database_file}.blobs")


def part_name(blob_id: str, index: int) -> str:
    return f"{blob_id}/{index}"


def _aead(blob: BlobRow) -> AESGCM:
    return AESGCM(bytes.fromhex(blob.key))


def _place(blob: BlobRow, index: int) -> bytes:
    """Return a part's associated data, by which it can't be passed off as another part or another blob's."""
    return f"{blob.app}\0{blob.digest}\0{blob.size}\0{index}".encode()
