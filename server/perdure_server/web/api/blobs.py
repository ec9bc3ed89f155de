"""The routes that download and upload a blob, with its content as a plain body.

An upload names its digest and its size first. So each part goes straight to the blob store, where it is encrypted, and
the server needs no temporary file.
"""

import asyncio
import hashlib
import secrets
from collections.abc import AsyncIterator
from contextlib import suppress

from starlette.responses import JSONResponse, Response

from perdure._shared import blob_format, limits, validation
from perdure._shared.errors import InvalidRequest, NotFound, PerdureError, Unavailable
from perdure.v1 import blob_service_pb2 as wire
from perdure_server.web import blob_download
from perdure_server.web.api import responses
from perdure_server.web.api.api_request import COMPRESSED, ApiRequest, seconds_of
from perdure_server.web.blob_transfers import PART_SECONDS, call_with_retries

_DEFAULT_KEEP_SECONDS = 86400
_FINISH_WAIT_SECONDS = 10
_KEEP_TRIES = 10


async def download(req: ApiRequest, digest: str) -> Response:
    await req.authenticate("ReadBlobPart")
    req.options()
    await _reserve_transfer(req)
    return await blob_download.download(req.wait, digest, req.reservations)


async def upload(req: ApiRequest, digest: str) -> Response:
    await req.authenticate("BeginBlob")
    keep = seconds_of(req.options("keep"), "keep", _DEFAULT_KEEP_SECONDS, limits.BLOB_HOLD_SECONDS, least=1)
    blob_format.check_digest(digest)
    if req.is_compressed:
        raise InvalidRequest(COMPRESSED)
    if "transfer-encoding" in req.http.headers:
        message = "a blob's size must be known first; send it with Content-Length, as curl -T FILE does"
        return responses.error(411, "invalid_argument", message)
    size = int(req.http.headers.get("content-length", 0))
    validation.check_size(size, limits.BLOB_BYTES, "the blob")

    await _reserve_transfer(req)
    await _Upload(req, digest, size).store(keep)
    return JSONResponse({blob_format.KEY: digest, "size": size})


async def _reserve_transfer(req: ApiRequest) -> None:
    req.reservations.enter_context(await req.shared.transfers.take(req.caller.fairness_key))


class _Upload:
    def __init__(self, req: ApiRequest, digest: str, size: int) -> None:
        self._req, self._digest, self._size = req, digest, size
        self._holder = secrets.token_hex(16)
        # It is empty if the blob is already stored.
        self._id = ""

    async def store(self, keep_seconds: float) -> None:
        self._id = (await self._req.call("BeginBlob", self._begin(_DEFAULT_KEEP_SECONDS))).upload_id
        try:
            await self._receive()
            await self._finish()
            await self._keep(keep_seconds)
        except BaseException:
            await self._discard()
            raise

    def _begin(self, hold_seconds: float) -> wire.BeginBlobRequest:
        return wire.BeginBlobRequest(
            digest=self._digest, size=self._size, holder=self._holder, hold_seconds=hold_seconds
        )

    async def _receive(self) -> None:
        """The body of a blob that is already stored is checked too, or a wrong digest would name other content."""
        hashed, body = hashlib.sha256(), _Body(self._req.http.stream())
        for index in range(blob_format.part_count(self._size)):
            data = await body.read(blob_format.part_size(self._size, index))
            await asyncio.to_thread(hashed.update, data)
            if self._id:
                await self._write(index, data)
            del data

        if (actual := f"sha256:{hashed.hexdigest()}") != self._digest:
            raise InvalidRequest(f"the body has the digest {actual}, not {self._digest}, and was not stored")

    async def _write(self, index: int, data: bytes) -> None:
        part = wire.WriteBlobPartRequest(upload_id=self._id, index=index, data=data)
        await call_with_retries(self._req.wait, "WriteBlobPart", part)

    async def _finish(self) -> None:
        request = wire.FinishBlobRequest(upload_id=self._id, wait_seconds=_FINISH_WAIT_SECONDS)
        # The upload is not found if another upload of the same blob has replaced it, which is as good.
        with suppress(NotFound):
            while self._id and not (await call_with_retries(self._req.wait, "FinishBlob", request)).stored:
                pass

    async def _keep(self, seconds: float) -> None:
        """Make the hold count from now, and make sure that the blob is stored."""
        for _ in range(_KEEP_TRIES):
            begun = await call_with_retries(self._req.wait, "BeginBlob", self._begin(seconds))
            if not begun.upload_id:
                return
            # An upload also begins if another one has replaced the stored copy during the call.
            await self._req.call("CancelBlob", wire.CancelBlobRequest(upload_id=begun.upload_id))
        raise Unavailable("the server has lost the upload; send the blob again")

    async def _discard(self) -> None:
        """If these calls fail too, the upload and the hold expire by themselves."""
        with suppress(PerdureError):
            await self._req.call("CancelBlob", wire.CancelBlobRequest(upload_id=self._id))
            await self._req.call("ReleaseBlobs", wire.ReleaseBlobsRequest(holder=self._holder))


class _Body:
    def __init__(self, arriving: AsyncIterator[bytes]) -> None:
        self._arriving, self._unread = arriving, bytearray()

    async def read(self, length: int) -> bytes:
        """Return the next bytes. If the client closes the connection before it has sent them, the stream raises."""
        try:
            async with asyncio.timeout(PART_SECONDS):
                while len(self._unread) < length:
                    self._unread += await anext(self._arriving)
        except TimeoutError:
            raise InvalidRequest(
                f"the body stalled, and was not stored: each MiB must arrive within {PART_SECONDS} seconds"
            ) from None
        data, self._unread = bytes(self._unread[:length]), self._unread[length:]
        return data
