"""Uploads and reads blobs, a part at a time."""

import base64
import hashlib
import itertools
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from lib.conformance.http_worker.context import Context, Failure, Stopped
from lib.conformance.http_worker.rpc import Json, Refused

_PART_BYTES, _BLOB_BYTES = 2**20, 5 * 2**30
_HOLD_SECONDS = 7 * 86400
_TRIES = 3


def upload_stream(ctx: Context, stream: IO[bytes]) -> Json:
    """Upload content that can be read only once. It is copied first, since an upload begins with the digest."""
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        return upload(ctx, copy)


def upload(ctx: Context, file: IO[bytes]) -> Json:
    """Upload the whole of a file that can seek, and return the reference to it."""
    hashed, size = hashlib.sha256(), 0
    for data in _parts_of(file):
        hashed.update(data)
        if (size := size + len(data)) > _BLOB_BYTES:
            raise Failure("PAYLOAD_TOO_LARGE", f"the blob is over the limit of {_BLOB_BYTES} bytes")

    digest = f"sha256:{hashed.hexdigest()}"
    begin = {"digest": digest, "size": size, "holder": ctx.task["runId"], "holdSeconds": _HOLD_SECONDS}
    for tries_left in reversed(range(_TRIES)):
        if not (upload_id := _call(ctx, "BeginBlob", begin).get("uploadId")):
            break
        try:
            _send(ctx, file, upload_id)
            break
        except Exception as error:
            # An upload is not found if another of the same blob has replaced it.
            if not (isinstance(error, Refused) and error.code == "not_found" and tries_left):
                with suppress(Refused):
                    ctx.servers.call("CancelBlob", {"uploadId": upload_id}, service="BlobService")
                raise
    return {"$blob": digest, "size": size}


def read(ctx: Context, digest: str, size: int) -> Iterator[bytes]:
    """Yield a blob's parts. The digest is checked before the last one is given out."""
    hashed, count = hashlib.sha256(), max(-(-size // _PART_BYTES), 1)
    for index in range(count):
        reply = _call(ctx, "ReadBlobPart", {"digest": digest, "index": index})
        hashed.update(data := base64.b64decode(reply.get("data", "")))
        is_altered = index == count - 1 and f"sha256:{hashed.hexdigest()}" != digest
        if is_altered or int(reply.get("size", 0)) != size:
            raise Refused("data_loss", f"the content of blob {digest} does not match its digest and its size")
        yield data


def _send(ctx: Context, file: IO[bytes], upload_id: str) -> None:
    for index, data in enumerate(_parts_of(file)):
        part = {"uploadId": upload_id, "index": index, "data": base64.b64encode(data).decode()}
        _call(ctx, "WriteBlobPart", part)
    while not _call(ctx, "FinishBlob", {"uploadId": upload_id, "waitSeconds": 10}).get("stored"):
        pass


def _parts_of(file: IO[bytes]) -> Iterator[bytes]:
    """Return a file's parts from its start. An empty file has one empty part."""
    file.seek(0)
    return itertools.chain([file.read(_PART_BYTES)], iter(lambda: file.read(_PART_BYTES), b""))


def _call(ctx: Context, method: str, request: Json) -> Json:
    while not ctx.lease.stop_reason():
        if (reply := ctx.servers.call(method, request, service="BlobService")) is not None:
            return reply
    raise Stopped
