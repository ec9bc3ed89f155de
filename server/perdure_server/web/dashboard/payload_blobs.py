"""Finds the blobs that a payload refers to. The JSON is not parsed, since it may be large or cut off."""

import re
from itertools import islice
from typing import NamedTuple

from perdure._shared import blob_format, limits

_DIGEST = rf'"\$blob"\s*:\s*"({blob_format.DIGEST_PATTERN})"'
_SIZE = r'"size"\s*:\s*([0-9]{1,10})'
# This can't match inside a string, where the quotes would be escaped.
_REFERENCE = re.compile(rf"\{{\s*(?:{_DIGEST}\s*,\s*{_SIZE}|{_SIZE}\s*,\s*{_DIGEST})\s*\}}")
_KEY_BEFORE = re.compile(r'(?<!\\)"([^"\\]+)"\s*:\s*\Z')
_KEY_LENGTH = 64


class ListedBlob(NamedTuple):
    digest: str
    size: int
    # The key whose value the blob is. It is empty in a list, and if the key is long or has an escape.
    key: str


class BlobList(NamedTuple):
    listed: list[ListedBlob]
    has_more: bool


def blobs_in(text: str, most: int, skipped: int = 0) -> BlobList:
    """Return at most `most` blobs, in the payload's order, after the first `skipped`."""
    references = _REFERENCE.finditer(text) if blob_format.KEY in text else ()
    possible = (each for each in references if _size_of(each) <= limits.BLOB_BYTES)
    found = list(islice(possible, skipped, skipped + most + 1))
    return BlobList([_listed(each) for each in found[:most]], len(found) > most)


def _size_of(reference: re.Match[str]) -> int:
    return int(reference[2] or reference[3])


def _listed(reference: re.Match[str]) -> ListedBlob:
    start = reference.start()
    key = _KEY_BEFORE.search(reference.string, max(start - _KEY_LENGTH, 0), start)
    return ListedBlob(reference[1] or reference[4], _size_of(reference), key[1] if key else "")
