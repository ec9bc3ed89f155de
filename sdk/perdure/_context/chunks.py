"""Encodes a value that a handler or a workflow emits."""

from typing import Any

from perdure._payloads.codec import PLAIN
from perdure._shared import limits, truncation, validation


def encode(value: Any, stream: str) -> tuple[str, int]:
    """Return the chunk's JSON and its size in bytes, or raise `InvalidRequest`."""
    if stream != limits.DEFAULT_STREAM:
        validation.check_name(stream, "the stream's name")
    text = PLAIN.encode(value, "the chunk")
    validation.check_size(size := truncation.size_of(text), limits.CHUNK_BYTES, "the chunk")
    return text, size
