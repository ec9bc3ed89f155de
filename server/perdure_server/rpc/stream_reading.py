"""Serves ReadStream: waits for chunks in the commit loop, and reads them on a reader thread."""

from collections.abc import Awaitable, Callable
from functools import partial

from perdure._shared import limits, validation
from perdure.v1 import stream_service_pb2 as wire
from perdure_server.core.model.stream_cursor import Cursor
from perdure_server.engine.commands.stream_commands import AwaitChunks
from perdure_server.masking.streams import HOLD_SECONDS, Hold
from perdure_server.rpc.auth.access import OPERATORS, Caller
from perdure_server.rpc.backend import Backend
from perdure_server.views.streams import pages

Read = Callable[[], Awaitable[wire.ReadStreamResponse]]


async def read_stream(
    backend: Backend, caller: Caller, request: wire.ReadStreamRequest
) -> wire.ReadStreamResponse | Read:
    name, cursor = request.stream or limits.DEFAULT_STREAM, Cursor.of(request.cursor, request.after)
    validation.check_name(name, "the stream's name")
    is_masked, run_id = request.masked or caller.role not in OPERATORS, request.run_id

    def read(start: Cursor) -> Read:
        return partial(
            backend.view, caller, pages.read_page, pages.PageRequest(run_id, name, start, is_masked)
        )

    if not request.wait_seconds > 0:
        return read(cursor)
    if not request.cursor:
        # Only a read can tell whether a new reader has anything to wait for.
        first = await read(cursor)()
        cursor = Cursor.of(first.cursor, 0)
        if first.chunks or first.ended:
            return first
    if not cursor.idle_at:
        return read(cursor)

    seconds = request.wait_seconds
    if cursor.is_held == Hold.UNTIL_ANY_CHANGE:
        seconds = min(seconds, HOLD_SECONDS / 4)
    arrived = await backend.ask(caller, AwaitChunks(caller.app, run_id, cursor), seconds)
    if arrived.chunks is None or is_masked or cursor.is_held:
        return read(cursor)

    # A reader that keeps up gets the chunks straight from the transaction that stored them.
    chunks = [each for each in arrived.chunks if each.stream == name]
    cursor = (cursor.past(chunks[-1]) if chunks else cursor).idle(arrived.checksum)
    return pages.response(chunks, cursor, arrived.status, has_ended=arrived.status.is_terminal)
