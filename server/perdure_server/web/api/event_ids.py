"""The ids of server-sent events, which say all that is needed to resume a stream after any event.

A reply to ReadStream has one cursor, for its end, and a connection can break in the middle of a reply's events. So the
id of the last event is that cursor, and the id of each earlier one is its offset and then that cursor.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from perdure._shared import truncation
from perdure._shared.errors import InvalidRequest
from perdure.v1 import stream_service_pb2 as wire

_OFFSET, _CURSOR = "[0-9]{1,18}", r"[0-9]+\.[0-9.]+"
_ID = re.compile(rf"({_OFFSET})(?:-({_CURSOR}))?|({_CURSOR})")


class Place(NamedTuple):
    """Where a reader resumes: at `cursor`, or else after the offset `after`."""

    after: int = 0
    cursor: str = ""
    # With `after`, the cursor at the end of the page that the reader was in. If the database still has the chunks up to
    # there, then no restore has taken away a chunk that the reader got.
    end_of_page: str = ""


def of_page(page: wire.ReadStreamResponse) -> Iterator[str]:
    """Yield an id for each chunk of a page that has any."""
    yield from (f"{chunk.offset}-{page.cursor}" for chunk in page.chunks[:-1])
    yield page.cursor


def parse(text: str) -> Place:
    """Read an event's id, or a plain offset."""
    if (found := _ID.fullmatch(text)) is None:
        raise InvalidRequest(
            "Last-Event-ID or after must be the id of an event or the offset of a chunk, "
            f"not {truncation.quoted(text)}"
        )
    offset, end_of_page, cursor = found.groups("")
    return Place(int(offset or 0), cursor, end_of_page)
