"""Lets a handler read the blobs in its input, and upload those that it makes."""

from functools import partial

from perdure._context.cancellation import CancellationToken
from perdure._payloads.blob import BlobServer, current_server
from perdure._payloads.blob_sources import Source
from perdure._rpc.blob_transfers import BlobTransfers

_CALL_SECONDS = 60
# The hold must last until a payload refers to the blob, which is usually when the attempt ends.
_HOLD_SECONDS = 7 * 86400


def serve_blobs(transfers: BlobTransfers, run_id: str, token: CancellationToken) -> None:
    """Call this in an attempt's own asyncio task, before its input is decoded."""
    uploaded: set[str] = set()

    def upload(source: Source) -> None:
        if source.digest not in uploaded:
            transfers.upload(source, run_id, _HOLD_SECONDS, _CALL_SECONDS, token.raise_if_cancelled)
            uploaded.add(source.digest)

    current_server.set(BlobServer(partial(transfers.read_part, seconds=_CALL_SECONDS), upload))
