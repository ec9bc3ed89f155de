"""How much an application keeps in the blob store."""

from typing import NamedTuple

from perdure_server.store.queries import blobs
from perdure_server.views.reader import ViewReader


class StoredBlobs(NamedTuple):
    number: int
    total_bytes: int


def stored_blobs(reader: ViewReader) -> StoredBlobs:
    """Uploads that have not finished do not count, and neither do blobs that are being deleted."""
    return StoredBlobs(*blobs.totals(reader.connection, reader.app))
