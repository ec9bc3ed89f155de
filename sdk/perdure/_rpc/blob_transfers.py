"""Uploads blobs and reads their parts. Every method blocks."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Protocol

from google.protobuf.message import Message

from perdure._shared import blob_format
from perdure._shared.errors import NotFound, PerdureError
from perdure.v1 import blob_service_pb2 as wire

# A server refuses a connection that has more parts than these in flight.
_WRITES_AT_ONCE, _READS_AT_ONCE = 3, 8
_FINISH_WAIT_SECONDS = 10
# How long to try to cancel an upload or release a hold. If the call fails, the upload or hold expires by itself.
_CLEAN_UP_SECONDS = 2
_TRIES = 3


class Content(Protocol):
    digest: str
    size: int
    read_part: Callable[[int], bytes]


class BlobTransfers:
    """One connection's transfers. `call` makes an RPC, and retries it for the given number of seconds."""

    def __init__(self, call: Callable[[str, Message, float], Any]) -> None:
        self._call = call
        self._writes = threading.Semaphore(_WRITES_AT_ONCE)
        self._reads = threading.Semaphore(_READS_AT_ONCE)

    def read_part(self, digest: str, index: int, *, seconds: float) -> bytes:
        with self._reads:
            data: bytes = self._call(
                "ReadBlobPart", wire.ReadBlobPartRequest(digest=digest, index=index), seconds
            ).data
        return data

    def upload(
        self,
        content: Content,
        holder: str,
        hold_seconds: float,
        seconds: float,
        raise_if_cancelled: Callable[[], None] = lambda: None,
    ) -> None:
        """Hold a blob, and upload it unless the server has it. `seconds` limits each call, and not the whole."""
        begin = wire.BeginBlobRequest(
            digest=content.digest, size=content.size, holder=holder, hold_seconds=hold_seconds
        )
        for tries_left in reversed(range(_TRIES)):
            if not (upload_id := self._call("BeginBlob", begin, seconds).upload_id):
                return
            try:
                self._write_parts(content, upload_id, seconds, raise_if_cancelled)
                finish = wire.FinishBlobRequest(upload_id=upload_id, wait_seconds=_FINISH_WAIT_SECONDS)
                while not self._call("FinishBlob", finish, seconds + _FINISH_WAIT_SECONDS).stored:
                    raise_if_cancelled()
                return
            except BaseException as error:
                # An upload is not found if another of the same blob has replaced it, or if a restore has lost it.
                if not (isinstance(error, NotFound) and tries_left):
                    self._clean_up("CancelBlob", wire.CancelBlobRequest(upload_id=upload_id))
                    raise

    def release(self, holder: str) -> None:
        self._clean_up("ReleaseBlobs", wire.ReleaseBlobsRequest(holder=holder))

    def _write_parts(
        self, content: Content, upload_id: str, seconds: float, raise_if_cancelled: Callable[[], None]
    ) -> None:
        def write(index: int) -> None:
            with self._writes:
                raise_if_cancelled()
                part = wire.WriteBlobPartRequest(
                    upload_id=upload_id, index=index, data=content.read_part(index)
                )
                self._call("WriteBlobPart", part, seconds)

        if (count := blob_format.part_count(content.size)) == 1:
            write(0)
            return
        with ThreadPoolExecutor(_WRITES_AT_ONCE, thread_name_prefix="perdure-blob") as threads:
            # After an error, `map` cancels the parts that have not begun.
            list(threads.map(write, range(count)))

    def _clean_up(self, method: str, request: Message) -> None:
        with suppress(PerdureError):
            self._call(method, request, _CLEAN_UP_SECONDS)
