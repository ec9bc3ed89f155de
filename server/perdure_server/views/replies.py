"""Helpers for building the replies of views."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from perdure._shared import limits, validation

Entry = TypeVar("Entry")
Item = TypeVar("Item", bound=Message)


def page_size(requested: int, *, default: int, largest: int) -> int:
    """Return the size of page to use for a request, in which 0 asks for the default."""
    return min(requested, largest) if requested > 0 else default


def timestamp(seconds: float | None) -> Timestamp | None:
    if seconds is None:
        return None
    whole, micros = divmod(round(seconds * 1e6), 1_000_000)
    return Timestamp(seconds=whole, nanos=micros * 1000)


def fitting(items: Iterable[Item], room: int = limits.REPLY_BYTES) -> Iterator[Item]:
    """Yield the first items, for as long as they fit together in `room` bytes of a reply."""
    for item in items:
        room -= item.ByteSize() + 8
        if room < 0:
            return
        yield item


def page_by_index(
    entries: Sequence[Entry], view: Callable[[Entry], Item], page_token: str
) -> tuple[list[Item], str]:
    """Return the views that fit in one reply, and the token of the next page."""
    first = validation.page_number(page_token)
    views = list(fitting(map(view, entries[first:])))
    following = first + len(views)
    return views, str(following) if following < len(entries) else ""
