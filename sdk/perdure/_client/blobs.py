"""`client.blobs`, for the blobs that are passed around outside payloads."""

from perdure._client.drivers import (
    AsyncDriver,
    BlockingDriver,
    Call,
    CallSequence,
    SubClient,
    Upload,
    operation,
)
from perdure._definitions.arguments import Duration, seconds
from perdure._payloads.blob import Blob
from perdure._payloads.blob_sources import Source
from perdure._shared import limits
from perdure._shared.errors import InvalidRequest
from perdure.v1.blob_service_pb2 import ReadBlobPartRequest


class _BlobCalls(SubClient):
    @operation
    def get(self, digest: str) -> CallSequence[Blob]:
        """Return the stored blob that has this digest, or raise `NotFound`."""
        if not isinstance(digest, str):
            raise InvalidRequest(f"get takes a blob's digest, not a {type(digest).__name__}")
        reply = yield Call("ReadBlobPart", ReadBlobPartRequest(digest=digest))
        return Blob(digest=digest, size=reply.size)

    @operation
    def put(self, blob: Blob, *, keep: Duration = 86400) -> CallSequence[Blob]:
        """Upload a blob unless the server has it, and keep it for at least `keep`, even if nothing refers to it."""
        if not isinstance(blob, Blob):
            raise InvalidRequest(f"put takes a Blob, not a {type(blob).__name__}; make one with Blob.of")
        if not 0 < (keep_seconds := seconds(keep, "keep")) <= limits.BLOB_HOLD_SECONDS:
            raise InvalidRequest(
                f"keep must be more than 0 and at most 30 days, not {keep_seconds:g} seconds"
            )
        yield Upload(blob._source or Source(blob.digest, blob.size, blob._part_reader()), keep_seconds)
        return Blob(digest=blob.digest, size=blob.size)


class Blobs(_BlobCalls, BlockingDriver):
    """The blobs of the client's application. A blob in a payload needs none of these calls."""


class AsyncBlobs(_BlobCalls, AsyncDriver):
    """The same calls as `Blobs`, to be awaited."""
