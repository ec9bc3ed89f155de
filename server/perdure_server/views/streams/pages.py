"""Serves ReadStream and ListStreams."""

from collections.abc import Iterable
from heapq import merge
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from perdure._shared import limits
from perdure._shared.enums import RunStatus
from perdure.v1 import stream_service_pb2 as wire
from perdure_server.core.changes import RESETS, Chunk
from perdure_server.core.model.stream_cursor import Cursor
from perdure_server.masking.streams import MaskedPage
from perdure_server.store.queries import chunk_reads
from perdure_server.views.reader import ViewReader
from perdure_server.views.streams.stored_stream import StoredStream

# A page ends once it has this many characters, or once this many rows have been passed, void chunks included.
_PAGE_LENGTH, _PAGE_ROWS = 64 * limits.KIB, 1_000


class PageRequest(NamedTuple):
    run_id: str
    stream: str
    cursor: Cursor
    is_masked: bool


def read_page(reader: ViewReader, request: PageRequest) -> wire.ReadStreamResponse:
    run, cursor = reader.run(request.run_id), request.cursor
    stream = StoredStream(reader, run, request.stream)
    if _has_gone_back(stream, cursor):
        return response([Chunk(run.id, RESETS, 0, "", 0, "1")], Cursor(0), run.status, has_ended=False)
    cursor = cursor._replace(began_at=cursor.began_at or run.last_offset + 1, idle_at=0, is_held=0)

    rows, is_whole = _next_rows(stream, cursor.offset)
    chunks = [row for row in rows if row.stream != RESETS and not stream.is_void(row)]
    shown, hold = stream.masked(chunks) if request.is_masked else MaskedPage(chunks)
    if hold:
        rows = [row for row in rows if row.offset < chunks[len(shown)].offset]
        cursor = cursor._replace(is_held=hold.value)

    shown += [row for row in rows if row.stream == RESETS and _may_have_chunks_of(row, stream, cursor)]
    cursor = cursor.past(rows[-1]) if rows else cursor
    if is_whole or cursor.is_held:
        cursor = cursor.idle(run.stream_checksum)
    if is_whole and not cursor.is_held:
        # Every reset that is still to be read comes after the reader began, whatever offset it gets.
        cursor = cursor._replace(began_at=1)
    shown.sort(key=attrgetter("offset"))
    return response(shown, cursor, run.status, has_ended=is_whole and run.status.is_terminal)


def response(
    chunks: Iterable[Chunk], cursor: Cursor, status: RunStatus, *, has_ended: bool
) -> wire.ReadStreamResponse:
    reply = wire.ReadStreamResponse(cursor=str(cursor), ended=has_ended, status=f"RUN_STATUS_{status}")
    for each in chunks:
        reply.chunks.add(
            offset=each.offset, stage=each.stage, value_json=each.json, is_reset=each.stream == RESETS
        )
    return reply


def list_streams(reader: ViewReader, request: wire.ListStreamsRequest) -> wire.ListStreamsResponse:
    run = reader.run(request.run_id)
    return wire.ListStreamsResponse(names=chunk_reads.stream_names(reader.connection, run.id))


def _next_rows(stream: StoredStream, after: int) -> tuple[list[Chunk], bool]:
    """Return a page of the stream's rows and of the run's resets, and whether no more are stored."""
    rows, length = [], 0
    for row in islice(merge(stream.rows(after), stream.resets(after), key=attrgetter("offset")), _PAGE_ROWS):
        rows.append(row)
        if (length := length + len(row.json)) >= _PAGE_LENGTH:
            return rows, False
    return rows, len(rows) < _PAGE_ROWS


def _has_gone_back(stream: StoredStream, cursor: Cursor) -> bool:
    """Return whether the database has lost what the reader has read, as in a restore."""
    if not cursor.stored_at:
        return cursor.offset > stream.run.last_offset
    return not any(cursor.is_at(stream.last_up_to(cursor.offset, of_resets=each)) for each in (False, True))


def _may_have_chunks_of(reset: Chunk, stream: StoredStream, cursor: Cursor) -> bool:
    """Return whether the reader may have got any chunk that the reset withdraws."""
    got_up_to = cursor.began_after if reset.offset < cursor.began_at else cursor.offset
    void_from = int(reset.json)
    if got_up_to < void_from:
        return False
    last = stream.last_up_to(got_up_to, reset.stage)
    return last is not None and last.offset >= void_from
