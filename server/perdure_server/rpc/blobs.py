"""Serves BlobService.

The blob store is used only on this module's own threads, and only a few calls may wait for them. So a store that is
slow or unreachable delays nothing but blobs.
"""

import asyncio
import hashlib
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from perdure._shared import blob_format, limits, validation
from perdure._shared.errors import Conflict, DataLoss, InvalidRequest
from perdure.v1 import blob_service_pb2 as wire
from perdure_server.engine.commands import blob_commands as commands
from perdure_server.rpc.auth.access import Caller
from perdure_server.rpc.detached import detached
from perdure_server.rpc.overload.budget import Budget
from perdure_server.store.blobs.blob_store import BlobStore
from perdure_server.store.queries import blobs as stored
from perdure_server.store.queries.blobs import DELETING, READY, UPLOADING, BlobRow

if TYPE_CHECKING:
    from perdure_server.rpc.backend import Backend

T = TypeVar("T")

_DEFAULT_HOLD_SECONDS = 86400
_LONGEST_WAIT_SECONDS = 60
_READ_AHEAD = 4
_THREADS = 16


class Blobs:
    def __init__(self, backend: "Backend", store: BlobStore | None) -> None:
        self._backend = backend
        self._store = store
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="perdure-blobs")
        # A write that waits has its part in memory, so few may.
        self._writes = Budget("blob parts being written", share=4, total=_THREADS // 2, backlog=4)
        self._reads = Budget("blob parts being read", share=4, total=_THREADS // 2, backlog=64)
        # The checks of finished uploads, by application and upload id.
        self._checks: dict[tuple[str, str], asyncio.Future[None]] = {}
        self._checking = asyncio.Semaphore(4)
        # The ids of the blobs in which this server has met a missing or altered part.
        self._damaged: set[str] = set()

    @property
    def store(self) -> BlobStore:
        if self._store is None:
            raise Conflict(
                "the server has no blob store. Servers on PostgreSQL need one that all of them can reach: start each "
                "with --blobs FOLDER or --blobs s3://BUCKET/PREFIX"
            )
        return self._store

    async def begin(self, caller: Caller, request: wire.BeginBlobRequest) -> wire.BeginBlobResponse:
        blob_format.check_digest(digest := request.digest)
        validation.check_name(request.holder, "holder")
        validation.check_size(size := request.size, limits.BLOB_BYTES, "the blob")
        if size < 0 or not 0 <= request.hold_seconds <= limits.BLOB_HOLD_SECONDS:
            raise InvalidRequest(
                f"size can't be negative, and hold_seconds must be from 0 to {limits.BLOB_HOLD_SECONDS}"
            )

        store, found = self.store, None
        # If the stored copy's row is damaged, the upload replaces it.
        with suppress(DataLoss):
            found = await self._ready(caller, digest)
        if found is not None and found.size != size:
            raise InvalidRequest(f"blob {digest} has {found.size} bytes, not {size}")
        store_id = await self._in_store(self._reads, caller, lambda: store.id)
        is_intact = (
            found is not None and found.store_id == store_id and await self._seems_intact(caller, found)
        )
        if not is_intact:
            await self._in_store(self._reads, caller, partial(store.check_room, size))

        upload = BlobRow("", caller.app, digest, size, store_id, secrets.token_hex(32), UPLOADING, None)
        intact_id = found.id if found and is_intact else None
        begin = commands.Begin(
            upload, intact_id, request.holder, request.hold_seconds or _DEFAULT_HOLD_SECONDS
        )
        return wire.BeginBlobResponse(upload_id=await self._backend.ask(caller, begin))

    async def write_part(
        self, caller: Caller, request: wire.WriteBlobPartRequest
    ) -> wire.WriteBlobPartResponse:
        upload, index, data = await self._by_id(caller, request.upload_id), request.index, request.data
        if upload is None or upload.status != UPLOADING:
            raise commands.no_such_upload()
        if len(data) != (wanted := blob_format.part_size(upload.size, index)):
            raise InvalidRequest(
                f"part {index} of a blob of {upload.size} bytes has {wanted} bytes, not {len(data)}"
            )
        await self._keep_alive(caller, upload)
        # The write goes on if the caller leaves, and so must the check after it.
        await asyncio.shield(detached(self._write(caller, upload, index, data)))
        return wire.WriteBlobPartResponse()

    async def finish(self, caller: Caller, request: wire.FinishBlobRequest) -> wire.FinishBlobResponse:
        validation.check_seconds(request.wait_seconds, "wait_seconds", zero_allowed=True)
        if (key := (caller.app, request.upload_id)) not in self._checks:
            self._checks[key] = detached(self._check(caller, request.upload_id))
            # The outcome waits a while for a caller that is between two calls.
            forget = partial(
                asyncio.get_running_loop().call_later, _LONGEST_WAIT_SECONDS, self._checks.pop, key, None
            )
            self._checks[key].add_done_callback(lambda _: forget())

        await asyncio.wait(
            [check := self._checks[key]], timeout=min(request.wait_seconds, _LONGEST_WAIT_SECONDS)
        )
        if check.done():
            self._checks.pop(key, None)
            check.result()
        return wire.FinishBlobResponse(stored=check.done())

    async def cancel(self, caller: Caller, request: wire.CancelBlobRequest) -> wire.CancelBlobResponse:
        await self._backend.ask(caller, commands.Cancel(caller.app, request.upload_id))
        return wire.CancelBlobResponse()

    async def release(self, caller: Caller, request: wire.ReleaseBlobsRequest) -> wire.ReleaseBlobsResponse:
        validation.check_name(request.holder, "holder")
        await self._backend.ask(caller, commands.Release(caller.app, request.holder))
        return wire.ReleaseBlobsResponse()

    async def read_part(self, caller: Caller, request: wire.ReadBlobPartRequest) -> wire.ReadBlobPartResponse:
        blob_format.check_digest(request.digest)
        blob = await self._ready(caller, request.digest)
        while blob is not None:
            blob_format.part_size(blob.size, request.index)
            try:
                return wire.ReadBlobPartResponse(
                    data=await self._read(caller, blob, request.index), size=blob.size
                )
            except DataLoss:
                # The blob may have just been deleted, or replaced by a new copy.
                tried, blob = blob, await self._ready(caller, request.digest)
                if blob == tried:
                    self._damaged.add(tried.id)
                    raise
        raise stored.not_found(request.digest)

    def close(self) -> None:
        for check in self._checks.values():
            check.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _write(self, caller: Caller, upload: BlobRow, index: int, data: bytes) -> None:
        def write() -> None:
            commands.check_store(upload.store_id, self.store.id)
            self.store.write_part(upload, index, data)

        await self._in_store(self._writes, caller, write)
        # If the upload was dropped meanwhile, its folder may have been deleted before this part arrived.
        if (after := await self._by_id(caller, upload.id)) is None or after.status == DELETING:
            await self._in_store(self._reads, caller, partial(self.store.delete, upload.id))
            raise commands.no_such_upload()

    async def _check(self, caller: Caller, upload_id: str) -> None:
        """Read an upload back from the store, and finish it if it has its digest. Otherwise delete it."""
        async with self._checking:
            if (upload := await self._by_id(caller, upload_id)) is None or upload.status == DELETING:
                raise commands.no_such_upload()
            if upload.status == READY:
                return

            await self._keep_alive(caller, upload)
            try:
                if await self._digest_of(caller, upload) != upload.digest:
                    raise DataLoss(f"its content does not have the digest {upload.digest}")
            except DataLoss as problem:
                await self._backend.ask(caller, commands.Cancel(caller.app, upload_id))
                raise InvalidRequest(
                    f"the blob was cut short or altered, and has not been stored: {problem}"
                ) from None

            await self._in_store(self._reads, caller, partial(self.store.sync, upload_id))
            await self._backend.ask(caller, commands.Finish(upload))

    async def _digest_of(self, caller: Caller, upload: BlobRow) -> str:
        hashed, count = hashlib.sha256(), blob_format.part_count(upload.size)
        for first in range(0, count, _READ_AHEAD):
            indexes = range(first, min(first + _READ_AHEAD, count))
            for data in await asyncio.gather(*(self._read(caller, upload, index) for index in indexes)):
                await asyncio.to_thread(hashed.update, data)
        return f"sha256:{hashed.hexdigest()}"

    async def _seems_intact(self, caller: Caller, blob: BlobRow) -> bool:
        """Return False if the stored copy is known to be damaged, or is gone, as it may be after a restore."""
        try:
            await self._read(caller, blob, blob_format.part_count(blob.size) - 1)
        except DataLoss:
            return False
        return blob.id not in self._damaged

    async def _keep_alive(self, caller: Caller, upload: BlobRow) -> None:
        if (upload.expires_at or 0) - self._backend.writer.now() < 0.9 * commands.UPLOAD_IDLE_SECONDS:
            await self._backend.ask(caller, commands.Prolong(caller.app, upload.id))

    async def _read(self, caller: Caller, blob: BlobRow, index: int) -> bytes:
        def read() -> bytes:
            commands.check_store(blob.store_id, self.store.id)
            return self.store.read_part(blob, index)

        return await self._in_store(self._reads, caller, read)

    async def _in_store(self, budget: Budget, caller: Caller, work: Callable[[], T]) -> T:
        reservation = await budget.take(caller.fairness_key)
        working = detached(asyncio.get_running_loop().run_in_executor(self._threads, work))
        working.add_done_callback(lambda _: reservation.release())
        return await asyncio.shield(working)

    async def _ready(self, caller: Caller, digest: str) -> BlobRow | None:
        return await self._backend.quick_view(
            caller, lambda reader, _: stored.ready(reader.connection, caller.app, digest), None
        )

    async def _by_id(self, caller: Caller, blob_id: str) -> BlobRow | None:
        return await self._backend.quick_view(
            caller, lambda reader, _: stored.by_id(reader.connection, caller.app, blob_id), None
        )
