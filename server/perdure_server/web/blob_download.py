"""Sends a blob as a file to save, one part at a time, for the API and for the dashboard."""

import asyncio
import hashlib
import logging
from contextlib import ExitStack

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from perdure._shared import blob_format, limits
from perdure._shared.errors import DataLoss, PerdureError
from perdure.v1.blob_service_pb2 import ReadBlobPartRequest
from perdure_server.web import connection_limits
from perdure_server.web.blob_transfers import PART_SECONDS, CallRpc, call_with_retries

log = logging.getLogger("perdure.server")

# A part is sent in slices, so that a slow reader does not have a second copy of it in the connection's buffer.
_SLICE_BYTES = 128 * limits.KIB
_HEADERS = {
    # A blob may be HTML or a script that anyone wrote, which must never run with this server's origin.
    "Content-Security-Policy": "sandbox; default-src 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    # nginx would otherwise copy the blob to its own disk, unencrypted.
    "X-Accel-Buffering": "no",
}


async def download(call: CallRpc, digest: str, reservations: ExitStack) -> Response:
    """Read the first part, so that a refusal still gets its status. The response then takes over the reservations."""
    first = await call("ReadBlobPart", ReadBlobPartRequest(digest=digest))
    parts = _CheckedParts(call, digest, first.size)
    await parts.accept(first.data)
    return _Download(parts, reservations.pop_all())


class _CheckedParts:
    """Goes through a blob's parts in order. The last is given out only if the whole has the right digest."""

    def __init__(self, call: CallRpc, digest: str, size: int) -> None:
        self.digest, self.size = digest, size
        self.current = b""
        self._call = call
        self._hashed, self._count = hashlib.sha256(), 0

    @property
    def is_at_last(self) -> bool:
        return self._count == blob_format.part_count(self.size)

    async def advance(self) -> None:
        self.current, request = b"", ReadBlobPartRequest(digest=self.digest, index=self._count)
        await self.accept((await call_with_retries(self._call, "ReadBlobPart", request)).data)

    async def accept(self, data: bytes) -> None:
        await asyncio.to_thread(self._hashed.update, data)
        self._count += 1
        if self.is_at_last and f"sha256:{self._hashed.hexdigest()}" != self.digest:
            raise DataLoss(f"the content of blob {self.digest} does not match its digest")
        self.current = data


class _Download(Response):
    media_type = "application/octet-stream"

    def __init__(self, parts: _CheckedParts, reservations: ExitStack) -> None:
        own_headers = {
            "Content-Disposition": f'attachment; filename="{parts.digest.replace(":", "-")}"',
            "Content-Length": str(parts.size),
        }
        super().__init__(headers=_HEADERS | own_headers)
        self._parts, self._reservations = parts, reservations

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection_limits.exempt(scope)
        ended = asyncio.create_task(connection_limits.until_disconnected(receive))
        with self._reservations as stack:
            stack.callback(ended.cancel)
            try:
                async with asyncio.timeout(PART_SECONDS):
                    await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
                if scope["method"] != "HEAD":
                    await self._send_parts(send, ended)
                async with asyncio.timeout(PART_SECONDS):
                    await send({"type": "http.response.body"})
                return
            except PerdureError as error:
                log.warning("the download of blob %s was broken off: %s", self._parts.digest, error)
            except TimeoutError:
                log.info("the download of blob %s was broken off: its reader has stalled", self._parts.digest)

            # The status has been sent, so only a broken connection can tell the client that it does not have the blob.
            connection_limits.abort(scope)
            await ended

    async def _send_parts(self, send: Send, ended: asyncio.Task[None]) -> None:
        parts = self._parts
        while not ended.done():
            async with asyncio.timeout(PART_SECONDS):
                for start in range(0, len(parts.current), _SLICE_BYTES):
                    data = parts.current[start : start + _SLICE_BYTES]
                    await send({"type": "http.response.body", "body": data, "more_body": True})
                    # If the client has gone, this lets the server learn of it before it writes again.
                    await asyncio.sleep(0)
            if parts.is_at_last:
                return
            await parts.advance()
