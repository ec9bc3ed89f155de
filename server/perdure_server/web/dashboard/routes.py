"""The dashboard's URLs, and what every request to them goes through."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial

from starlette.datastructures import QueryParams
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from perdure._shared import limits, validation
from perdure._shared.errors import Forbidden, InvalidRequest, NotFound, PerdureError, Unauthorized
from perdure_server.rpc.backend import Backend
from perdure_server.rpc.budget import Budget
from perdure_server.rpc.listening import Protection
from perdure_server.web import cross_site
from perdure_server.web.dashboard.page_request import Visit, go_to, link
from perdure_server.web.dashboard.pages import (
    actions,
    bulk,
    fleet,
    front,
    logs,
    run,
    schedules,
    sign_in,
    stage,
)
from perdure_server.web.http_statuses import http_status

log = logging.getLogger("perdure.server")

Page = Callable[[Visit], Awaitable[Response]]

# The largest payload, with every byte percent-encoded.
_FORM_BYTES = 4 * limits.PAYLOAD_BYTES
_ANONYMOUS_FORM_BYTES = 16 * limits.KIB
_FORM_FIELDS = 10_000
_FORM_SECONDS = 30
_LOOK, _POST, _BOTH = ["GET"], ["POST"], ["GET", "POST"]


class Dashboard:
    def __init__(self, backend: Backend, protection: Protection) -> None:
        self._backend = backend
        self._protection = protection
        self._pages = Budget("pages in progress", share=4, total=8, backlog=200)
        self._forms = Budget(
            "forms arriving", share=2 * _FORM_BYTES, total=3 * _FORM_BYTES, backlog=20 * _FORM_BYTES
        )

        pages: list[tuple[str, Page, list[str]]] = [
            ("/", front.front, _LOOK),
            ("/waiting", front.waiting, _LOOK),
            ("/all/{action}", bulk.act, _BOTH),
            ("/runs/{run_id}", run.run, _LOOK),
            ("/runs/{run_id}/context", run.context_value, _LOOK),
            ("/runs/{run_id}/signals/{number}", run.signal_payload, _LOOK),
            ("/runs/{run_id}/stages/{position}", stage.stage, _LOOK),
            ("/runs/{run_id}/stages/{position}/{part}", stage.payload, _LOOK),
            ("/runs/{run_id}/{action}", actions.act, _BOTH),
            ("/workers", fleet.workers, _LOOK),
            ("/policies", fleet.policies, _LOOK),
            ("/schedules", schedules.schedules, _LOOK),
            ("/schedule", schedules.schedule, _LOOK),
            ("/schedule/{action}", schedules.act, _POST),
            ("/logs", logs.logs, _LOOK),
        ]
        doors: list[tuple[str, Page, list[str]]] = [
            ("/sign-in", partial(sign_in.sign_in, has_tls=protection.has_tls), _BOTH),
            ("/sign-out", sign_in.sign_out, _POST),
        ]
        self.routes: list[BaseRoute] = [
            Mount("/static", StaticFiles(packages=[(__package__, "static")])),
            *(Route(path, partial(self._serve, page, True), methods=how) for path, page, how in doors),
            *(Route(path, partial(self._serve, page, False), methods=how) for path, page, how in pages),
            Route("/{path:path}", partial(self._serve, _nowhere, False)),
        ]

    async def _serve(self, page: Page, is_open_to_all: bool, request: Request) -> Response:
        visit, began = Visit(request, self._backend), time.monotonic()
        try:
            await self._admit(visit, is_open_to_all)
            response = await self._show(page, visit)
        except ClientDisconnect:
            response = Response(status_code=400)
        except PerdureError as error:
            response = await _refusal(visit, error)
        except Exception:
            log.exception("the page %s failed", ascii(request.scope["path"]))
            response = await _refusal(visit, PerdureError("the server failed at this page; its log says why"))

        response.headers.update(cross_site.HEADERS)
        # By this a live page paces itself.
        response.headers["Server-Timing"] = f"page;dur={(time.monotonic() - began) * 1000:.0f}"
        return response

    async def _admit(self, visit: Visit, is_open_to_all: bool) -> None:
        request, keyring = visit.request, self._backend.keyring
        needs_key = await keyring.needs_key()
        if not (needs_key and self._protection.has_tls):
            cross_site.require_loopback_name(request)
        if request.method == "POST":
            cross_site.require_own_origin(request)

        if not is_open_to_all:
            # A cookie can be left from another database that was served at this address.
            digest = sign_in.credential_of(request) if needs_key else None
            visit.caller = await keyring.identify(digest, cross_site.peer_of(request))
            visit.is_signed_in = needs_key

    async def _show(self, page: Page, visit: Visit) -> Response:
        request = visit.request
        if visit.caller is None:
            if request.method == "POST":
                visit.form = await _form(request, _stated_size(request, _ANONYMOUS_FORM_BYTES))
            return await page(visit)

        size = _stated_size(request, _FORM_BYTES) if request.method == "POST" else 0
        with await self._forms.take(visit.caller.flow, size) if size else nullcontext():
            if request.method == "POST":
                visit.form = await _form(request, size)
            with await self._pages.take(visit.caller.flow):
                return await page(visit)


def _stated_size(request: Request, most_bytes: int) -> int:
    """The most that the body can hold. A form that is too large is refused before it is read."""
    if "transfer-encoding" in request.headers:
        return most_bytes
    size = int(request.headers.get("content-length", 0))
    validation.check_size(size, most_bytes, "the form")
    return size


async def _form(request: Request, most_bytes: int) -> QueryParams:
    body = bytearray()
    try:
        async with asyncio.timeout(_FORM_SECONDS):
            async for chunk in request.stream():
                body += chunk
                validation.check_size(len(body), most_bytes, "the form")
    except TimeoutError:
        raise InvalidRequest(f"the form did not arrive within {_FORM_SECONDS} seconds") from None

    validation.check_count(body.count(b"&") + 1, _FORM_FIELDS, "the form's fields")
    # Decoding the largest form takes about a second.
    return await asyncio.to_thread(QueryParams, bytes(body))


async def _refusal(visit: Visit, error: PerdureError) -> Response:
    if isinstance(error, Unauthorized) and not isinstance(error, Forbidden):
        wanted = visit.here() if visit.request.method == "GET" else "/"
        return go_to(link("/sign-in", next=None if wanted == "/" else wanted))

    status = http_status(error)
    return await visit.page("refusal.html", status, error=str(error), status=status)


async def _nowhere(_visit: Visit) -> Response:
    raise NotFound("there is no such page")
