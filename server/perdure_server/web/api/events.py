"""Serves a stream as server-sent events.

The next page is read only once the last has been sent, so a slow reader costs one page of memory.
"""

import json
from collections.abc import AsyncIterator
from contextlib import ExitStack

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from perdure._shared.errors import PerdureError, Unavailable
from perdure._shared.status_codes import details_of, status_of
from perdure.v1 import run_pb2
from perdure.v1 import stream_service_pb2 as wire
from perdure_server.web.api import event_ids
from perdure_server.web.api.api_request import ApiRequest

_MEDIA_TYPE = "text/event-stream"
# nginx would otherwise collect the events until its buffer is full.
_HEADERS = {"X-Accel-Buffering": "no"}
# Something is sent at least this often, so that proxies keep the connection open.
_WAIT_SECONDS = 15
# A browser connects again this many milliseconds after a connection has ended. If its page does not close the
# `EventSource` at the end of the stream, it should do so seldom.
_RECONNECT_SOON, _RECONNECT_SELDOM = "retry: 500\n\n", "retry: 3600000\n"
# In valid JSON, a line break can only be white space between tokens, and Unicode's other line separators can only be in
# strings. Some readers end a line at those too.
_LINE_BREAKS = str.maketrans(
    {"\r": " ", "\n": " ", "\x85": r"\u0085", "\u2028": r"\u2028", "\u2029": r"\u2029"}
)


class _EventResponse(StreamingResponse):
    def __init__(self, events: AsyncIterator[str], reservations: ExitStack) -> None:
        super().__init__(events, headers=_HEADERS, media_type=_MEDIA_TYPE)
        self._reservations = reservations

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._reservations:
            await super().__call__(scope, receive, send)


async def follow(req: ApiRequest, run_id: str, name: str) -> Response:
    try:
        if req.is_signed:
            await req.authenticate_address(run_id, "streams", name)
        else:
            await req.authenticate("ReadStream")
            req.options("after")
        request = wire.ReadStreamRequest(run_id=run_id, stream=name)
        first = await _first_page(req, request)
    except Unavailable as error:
        # A browser never connects again after an error status, but it does after a stream that has ended.
        if _MEDIA_TYPE not in req.http.headers.get("accept", ""):
            raise
        return Response(f": {json.dumps(details_of(error))}\n{_RECONNECT_SOON}", media_type=_MEDIA_TYPE)
    return _EventResponse(_events(req, request, first), req.reservations.pop_all())


async def _first_page(req: ApiRequest, request: wire.ReadStreamRequest) -> wire.ReadStreamResponse:
    place = event_ids.parse(
        req.http.headers.get("last-event-id") or req.http.query_params.get("after") or "0"
    )
    request.after, request.cursor = place.after, place.cursor
    page: wire.ReadStreamResponse = await req.call("ReadStream", request)
    if not place.end_of_page:
        return page

    # Check for a restore only after reading the page, so that a restore between the two reads is noticed too.
    request.cursor = place.end_of_page
    further: wire.ReadStreamResponse = await req.call("ReadStream", request)
    has_gone_back = any(chunk.is_reset and not chunk.stage for chunk in further.chunks)
    return further if has_gone_back else page


async def _events(
    req: ApiRequest, request: wire.ReadStreamRequest, page: wire.ReadStreamResponse
) -> AsyncIterator[str]:
    yield _RECONNECT_SOON
    request.wait_seconds = _WAIT_SECONDS
    try:
        while True:
            yield "".join(map(_event, page.chunks, event_ids.of_page(page))) or ":\n\n"
            if page.ended:
                break
            request.cursor = page.cursor
            page = await req.wait("ReadStream", request)
        last = {"status": run_pb2.RunStatus.Name(page.status).removeprefix("RUN_STATUS_")}
    except Unavailable:
        return
    except PerdureError as error:
        last = {"code": status_of(error).name.lower(), "message": details_of(error)}
    yield f"{_RECONNECT_SELDOM}event: end\ndata: {json.dumps(last)}\n\n"


def _event(chunk: wire.Chunk, event_id: str) -> str:
    value, kind = chunk.value_json.translate(_LINE_BREAKS), "event: reset\n" if chunk.is_reset else ""
    data = f'{{"offset":{chunk.offset},"stage":{json.dumps(chunk.stage)},"value":{value}}}'
    return f"id: {event_id}\n{kind}data: {data}\n\n"
