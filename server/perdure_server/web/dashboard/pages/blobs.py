"""The download of a blob, and the list of all the blobs in a payload."""

import asyncio
from contextlib import ExitStack
from typing import Any

from google.protobuf.message import Message
from starlette.responses import PlainTextResponse, Response

from perdure_server.rpc.overload.budget import Budget
from perdure_server.web import blob_download
from perdure_server.web.dashboard.page_request import PageRequest
from perdure_server.web.dashboard.pages import sign_in
from perdure_server.web.dashboard.payload_blobs import blobs_in

_PAGE = 100


async def download(req: PageRequest, *, transfers: Budget) -> Response:
    req.require("ReadBlobPart")
    assert req.caller is not None

    async def call(method: str, request: Message) -> Any:
        if req.is_signed_in:
            # The session may end during a long download.
            await sign_in.identify(req)
        return await req.call(method, request)

    with ExitStack() as reservations:
        # To wait for room here would keep the caller's other pages waiting too.
        reservations.enter_context(transfers.take_now(req.caller.fairness_key, 1))
        return await blob_download.download(call, req.http.path_params["digest"], reservations)


async def payload_or_its_blobs(req: PageRequest, text: str) -> Response:
    """Answer with a whole payload or, if the parameter `blobs` gives a page's number, with a page of its blobs."""
    if not (page := req.number("blobs")):
        return PlainTextResponse(text)
    skipped = (page - 1) * _PAGE
    found = await asyncio.to_thread(blobs_in, text, _PAGE, skipped)
    return await req.render("blobs.html", found=found, page=page, skipped=skipped)
