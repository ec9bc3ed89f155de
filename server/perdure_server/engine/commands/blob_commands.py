"""The commands that change the rows of blobs. None of them touches the blob store, which may be slow."""

from perdure._shared.errors import Conflict, NotFound
from perdure_server.engine.commands.base import Acknowledged, Command
from perdure_server.engine.transaction import Transaction
from perdure_server.store.blobs.blob_store import ID_OBJECT
from perdure_server.store.queries import blob_references, blobs
from perdure_server.store.queries.blobs import READY, UPLOADING, BlobRow

UPLOAD_IDLE_SECONDS = 3600


class Begin(Command[str]):
    """Holds a blob, and adds `upload` unless the stored copy is `intact_id`. The answer is the upload's id, or ""."""

    def __init__(self, upload: BlobRow, intact_id: str | None, holder: str, hold_seconds: float) -> None:
        super().__init__(upload.app)
        self._upload, self._intact_id = upload, intact_id
        self._holder, self._hold_seconds = holder, hold_seconds

    def decide(self, txn: Transaction) -> None:
        connection, now, upload = txn.connection, txn.ctx.now, self._upload
        check_store(blobs.store_in_use(connection), upload.store_id)

        rows = blobs.lock(connection, [(self.app, upload.digest)])
        blob_references.hold(connection, self.app, self._holder, upload.digest, now + self._hold_seconds)
        self._upload_id = ""
        if (self._intact_id, self.app, upload.digest, READY) not in rows:
            self._upload_id = txn.ctx.ids.make(now)
            blobs.add(connection, upload._replace(id=self._upload_id, expires_at=now + UPLOAD_IDLE_SECONDS))

    def answer(self, txn: Transaction) -> str:
        return self._upload_id


class _OfUpload(Acknowledged):
    def __init__(self, app: str, upload_id: str) -> None:
        super().__init__(app)
        self._upload_id = upload_id

    def locked(self, txn: Transaction) -> BlobRow | None:
        """Return the upload, unless it has ended."""
        found = blobs.by_id(txn.connection, self.app, self._upload_id, "FOR UPDATE")
        return found if found and found.status == UPLOADING else None


class Prolong(_OfUpload):
    def decide(self, txn: Transaction) -> None:
        if upload := self.locked(txn):
            blobs.set_status(txn.connection, [upload.id], UPLOADING, txn.ctx.now + UPLOAD_IDLE_SECONDS)


class Cancel(_OfUpload):
    def decide(self, txn: Transaction) -> None:
        if upload := self.locked(txn):
            blobs.mark_for_deletion(txn.connection, [upload.id])


class Finish(Acknowledged):
    """Makes a checked upload the blob's stored copy, in place of any earlier one."""

    def __init__(self, upload: BlobRow) -> None:
        super().__init__(upload.app)
        self._upload = upload

    def decide(self, txn: Transaction) -> None:
        connection, upload = txn.connection, self._upload
        statuses = {
            blob_id: status for blob_id, _, _, status in blobs.lock(connection, [(self.app, upload.digest)])
        }
        if statuses.pop(upload.id, None) not in (UPLOADING, READY):
            raise no_such_upload()
        blobs.mark_for_deletion(connection, [each for each, status in statuses.items() if status == READY])
        blobs.set_status(connection, [upload.id], READY, None)


class Release(Acknowledged):
    def __init__(self, app: str, holder: str) -> None:
        super().__init__(app)
        self._holder = holder

    def decide(self, txn: Transaction) -> None:
        blob_references.release(txn.connection, self.app, self._holder)


class Collect(Command[bool]):
    """Deletes the rows of blobs whose parts are gone, and marks more. The answer is whether anything expired."""

    def __init__(self, deleted_ids: list[str]) -> None:
        super().__init__("")
        self._deleted_ids = deleted_ids

    def answer(self, txn: Transaction) -> bool:
        # This is not done in `decide`, since the references that this transaction adds have not been written by then.
        connection, now = txn.connection, txn.ctx.now
        blobs.delete(connection, self._deleted_ids)
        return blobs.drop_idle_uploads(connection, now) + blob_references.collect(connection, now) > 0


def no_such_upload() -> NotFound:
    return NotFound("there is no such upload of a blob; it has ended, or was dropped")


def check_store(wanted_id: str | None, own_id: str) -> None:
    if wanted_id not in (None, own_id):
        raise Conflict(
            "this server's blob store is not the one that has the database's blobs; start every server with the same "
            f"--blobs as before, which all of them can reach. Only if that store is lost for good, write {wanted_id} "
            f"into the new one's file {ID_OBJECT!r}, and restart"
        )
