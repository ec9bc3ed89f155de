"""How a payload refers to a blob, and how a blob is divided into parts. See blob_service.proto."""

import re
from typing import Any

from perdure._shared import limits
from perdure._shared.errors import InvalidRequest
from perdure._shared.truncation import quoted

KEY = "$blob"
DIGEST_PATTERN = "sha256:[0-9a-f]{64}"

_DIGEST = re.compile(DIGEST_PATTERN)
_REFERENCE = re.compile(rf'"\$blob"\s*:\s*"({DIGEST_PATTERN})"'.encode())
# This also finds a reference in JSON that has been put inside a JSON string.
_ANY_REFERENCE = re.compile(rf'"\$blob\\*"\s*:\s*\\*"({DIGEST_PATTERN})')


def digests_in_request(serialized: bytes) -> set[str]:
    """Return the digests of the blobs that the payloads in a serialized message refer to."""
    return {each.decode() for each in _REFERENCE.findall(serialized)}


def digests_in_text(text: str) -> set[str]:
    """Return the digest of every blob that a reader of this JSON might want."""
    return set(_ANY_REFERENCE.findall(text))


def is_reference(value: Any) -> bool:
    """Return whether a decoded JSON value is a reference to a blob."""
    return (
        type(value) is dict
        and value.keys() == {KEY, "size"}
        and isinstance(value[KEY], str)
        and _DIGEST.fullmatch(value[KEY]) is not None
        and type(value["size"]) is int
        and 0 <= value["size"] <= limits.BLOB_BYTES
    )


def check_digest(digest: str) -> None:
    if not _DIGEST.fullmatch(digest):
        raise InvalidRequest(
            f"a blob's digest is 'sha256:' and 64 lowercase hex digits, not {quoted(digest)}"
        )


def part_count(size: int) -> int:
    return max(-(-size // limits.BLOB_PART_BYTES), 1)


def part_size(size: int, index: int) -> int:
    """Return the length of one part of a blob of this size. Raise `InvalidRequest` if there is no such part."""
    if not 0 <= index < part_count(size):
        raise InvalidRequest(f"a blob of {size} bytes has the parts 0 to {part_count(size) - 1}, not {index}")
    return min(size - index * limits.BLOB_PART_BYTES, limits.BLOB_PART_BYTES)
