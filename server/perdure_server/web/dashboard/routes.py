"""The dashboard's URLs, and the access checks, limits and error handling that every request goes through."""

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
from perdure._shared.errors import (
    Conflict,
    DataLoss,
    Forbidden,
    InvalidRequest,
    NotFound,
    Overloaded,
    PerdureError,
    Unauthorized,
)
from perdure._shared.truncation import quoted
from perdure_server.rpc.backend import Backend
from perdure_server.rpc.listening import Protection
from perdure_server.rpc.overload.budget import Budget
from perdure_server.web import blob_transfers, cross_site
from perdure_server.web.dashboard import path_prefix
from perdure_server.web.dashboard.page_request import PageRequest
from perdure_server.web.dashboard.pages import (
    actions,
    blobs,
    bulk,
    entities,
    fleet,
    front,
    logs,
    run,
    schedules,
    sign_in,
    stage,
    webhooks,
)
from perdure_server.web.http_statuses import http_status

log = logging.getLogger("perdure.server")

Page = Callable[[PageRequest], Awaitable[Response]]

# Enough for the largest payload with every byte percent-encoded.
_FORM_BYTES = 4 * limits.PAYLOAD_BYTES
_ANONYMOUS_FORM_BYTES = 16 * limits.KIB
_FORM_FIELDS = 10_000
_FORM_SECONDS = 30
_GET, _POST, _GET_AND_POST = ["GET"], ["POST"], ["GET", "POST"]
# The errors that the usual heading for their status would misdescribe.
_HEADINGS = {DataLoss: "Stored data is damaged", Overloaded: "The server can't do that just now"}


class Dashboard:
    def __init__(self, backend: Backend, protection: Protection) -> None:
        self._backend = backend
        self._protection = protection
        self._pages = Budget("pages in progress", share=4, total=8, backlog=200)
        self._forms = Budget(
            "forms arriving", share=2 * _FORM_BYTES, total=3 * _FORM_BYTES, backlog=20 * _FORM_BYTES
        )

        pages: list[tuple[str, Page, list[str]]] = [
            ("/", front.front, _GET),
            ("/waiting", front.waiting, _GET),
            ("/all/{action}", bulk.act, _GET_AND_POST),
            ("/runs/{run_id}", run.run, _GET),
            ("/runs/{run_id}/context", run.context_value, _GET),
            ("/runs/{run_id}/signals/{number}", run.signal_payload, _GET),
            ("/runs/{run_id}/stages/{position}", stage.stage, _GET),
            ("/runs/{run_id}/stages/{position}/{part}", stage.payload, _GET),
            ("/runs/{run_id}/{action}", actions.act, _GET_AND_POST),
            ("/blobs/{digest}", partial(blobs.download, transfers=blob_transfers.new_budget()), _GET),
            ("/entities", entities.entities, _GET),
            ("/entity", entities.entity, _GET),
            ("/entity/state", entities.state, _GET),
            ("/workers", fleet.workers, _GET),
            ("/policies", fleet.policies, _GET),
            ("/schedules", schedules.schedules, _GET),
            ("/schedule", schedules.schedule, _GET),
            ("/schedule/{action}", schedules.act, _POST),
            ("/webhooks", webhooks.webhooks, _GET),
            ("/webhook", webhooks.webhook, _GET),
            ("/logs", logs.logs, _GET),
        ]
        public_pages: list[tuple[str, Page, list[str]]] = [
            ("/sign-in", partial(sign_in.sign_in, has_tls=protection.has_tls), _GET_AND_POST),
            ("/sign-out", sign_in.sign_out, _POST),
        ]
        self.routes: list[BaseRoute] = [
            Mount("/static", StaticFiles(packages=[(__package__, "static")])),
            *(
                Route(path, partial(self._serve, page, True), methods=methods)
                for path, page, methods in public_pages
            ),
            *(
                Route(path, partial(self._serve, page, False), methods=methods)
                for path, page, methods in pages
            ),
            Route("/{path:path}", partial(self._serve, _not_found, False)),
        ]

    async def _serve(self, page: Page, is_public: bool, request: Request) -> Response:
        req = PageRequest(request, self._backend, path_prefix.of(request, self._protection.public_url))
        began = time.monotonic()
        try:
            await self._authenticate(req, is_public)
            response = await self._show(page, req)
        except ClientDisconnect:
            response = Response(status_code=400)
        except PerdureError as error:
            response = await _error_page(req, error)
        except Exception:
            log.exception("the page %s failed", ascii(request.scope["path"]))
            response = await _error_page(
                req, PerdureError("the server failed at this page; its log says why")
            )

        if location := response.headers.get("location"):
            response.headers["location"] = req.prefix + location
        for name, value in cross_site.HEADERS.items():
            response.headers.setdefault(name, value)
        # live.js reads this header, and refreshes a page less often the longer the server takes over it.
        response.headers["Server-Timing"] = f"page;dur={(time.monotonic() - began) * 1000:.0f}"
        return response

    async def _authenticate(self, req: PageRequest, is_public: bool) -> None:
        request, keyring = req.http, self._backend.keyring
        needs_key = await keyring.needs_key()
        if not (needs_key and self._protection.has_tls):
            cross_site.require_loopback_name(request)
        if not needs_key and self._protection.public_url:
            cross_site.refuse_forwarded(request)
        if request.method == "POST":
            cross_site.require_own_origin(request)

        if not is_public:
            # Ignore the cookie if no key is needed. It may be left over from when this address served another database.
            req.caller = await (
                sign_in.identify(req) if needs_key else keyring.identify(None, cross_site.peer_of(request))
            )
            req.is_signed_in = needs_key

    async def _show(self, page: Page, req: PageRequest) -> Response:
        request = req.http
        if req.caller is None:
            if request.method == "POST":
                req.form = await _form(request, _stated_size(request, _ANONYMOUS_FORM_BYTES))
            return await page(req)

        size = _stated_size(request, _FORM_BYTES) if request.method == "POST" else 0
        with await self._forms.take(req.caller.fairness_key, size) if size else nullcontext():
            if request.method == "POST":
                req.form = await _form(request, size)
                _require_same_application(req.form, req.caller.app)
            with await self._pages.take(req.caller.fairness_key):
                return await page(req)


def _require_same_application(form: QueryParams, app: str) -> None:
    """A browser's tabs share one session, so a sign-in in one tab changes whom the forms in the others act for."""
    if (shown_for := form.get("app", app)) != app:
        raise Conflict(
            f"that page showed the application {quoted(shown_for)}, but you have since signed in to {app!r}, "
            "so nothing was done"
        )


def _stated_size(request: Request, most_bytes: int) -> int:
    """Return the body's stated length, or `most_bytes` if it is chunked. Raises if the stated length is too large."""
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
    # Decoding the largest form takes about a second, so it must not run on the event loop.
    return await asyncio.to_thread(QueryParams, bytes(body))


async def _error_page(req: PageRequest, error: PerdureError) -> Response:
    if isinstance(error, Unauthorized) and not isinstance(error, Forbidden):
        return sign_in.ask_for_key(req)

    status, heading = http_status(error), _HEADINGS.get(type(error))
    return await req.render("refusal.html", status, error=str(error), status=status, heading=heading)


async def _not_found(_req: PageRequest) -> Response:
    raise NotFound("there is no such page")
