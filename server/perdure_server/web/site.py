"""The HTTP application, with the API, the dashboard, health checks and metrics, and the uvicorn server that runs it."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from perdure._shared.errors import PerdureError, Unavailable
from perdure_server.rpc.auth.access import VIEWERS, Caller, credential
from perdure_server.rpc.backend import Backend
from perdure_server.rpc.calls import Calls
from perdure_server.rpc.listening import Protection
from perdure_server.rpc.overload.budget import Budget
from perdure_server.web.api.api_request import Shared
from perdure_server.web.api.routes import Api
from perdure_server.web.connection_limits import bounded_protocol
from perdure_server.web.cross_site import peer_of, refuse_forwarded, require_loopback_name
from perdure_server.web.dashboard.routes import Dashboard
from perdure_server.web.http_statuses import http_status
from perdure_server.web.metrics import Metrics, read_stored

_READY_SECONDS = 3


class Site:
    def __init__(
        self, backend: Backend, calls: Calls, metrics: Metrics, protection: Protection, *, is_private: bool
    ) -> None:
        """A private site, as that of an embedded server, serves only signed addresses and webhooks."""
        self._backend = backend
        self._metrics = metrics
        self._scrapes = Budget("requests for metrics", share=2, total=4, backlog=100)
        self._protection = protection
        routes = Api(Shared(backend, calls, accepts_keys=not is_private)).routes
        if not is_private:
            routes += [
                Route("/livez", self._live),
                Route("/readyz", self._ready),
                Route("/metrics", self._scrape),
            ]
            routes += Dashboard(backend, protection).routes
        self.application = Starlette(routes=routes, exception_handlers={PerdureError: _refuse})

    async def _live(self, _request: Request) -> Response:
        if not self._backend.writer.is_alive:
            raise Unavailable("the commit loop has ended")
        return PlainTextResponse("ok\n")

    async def _ready(self, _request: Request) -> Response:
        """Say whether the server can serve calls. Anyone may ask, so the reply gives no reason."""
        try:
            async with asyncio.timeout(_READY_SECONDS):
                await self._backend.keyring.needs_key()
            is_ready = self._backend.is_ready
        except (Unavailable, TimeoutError):
            is_ready = False
        return PlainTextResponse("ok\n") if is_ready else PlainTextResponse("not ready\n", 503)

    async def _scrape(self, request: Request) -> Response:
        caller = await self._identify(request)
        caller.require(VIEWERS, "/metrics")
        with await self._scrapes.take(caller.fairness_key):
            text = self._metrics.render(caller.app, await self._backend.view(caller, read_stored, None))
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def _identify(self, request: Request) -> Caller:
        digest = credential(request.headers.get("authorization"))
        caller = await self._backend.keyring.identify(digest, peer_of(request))
        if digest is None:
            require_loopback_name(request)
            if self._protection.public_url:
                refuse_forwarded(request)
        return caller


async def _refuse(_request: Request, error: Exception) -> Response:
    status = http_status(error)
    return PlainTextResponse(f"{error}\n", status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Keep uvicorn from installing signal handlers, since the process has its own."""
        yield


@asynccontextmanager
async def serving(site: Site, listener: socket.socket, protection: Protection) -> AsyncIterator[None]:
    logging.getLogger("uvicorn").setLevel(logging.WARNING)
    config = uvicorn.Config(
        site.application,
        log_config=None,
        access_log=False,
        lifespan="off",
        http=bounded_protocol(),
        ws="none",
        server_header=False,
        timeout_graceful_shutdown=1,
        ssl_certfile=protection.certificate,
        ssl_keyfile=protection.private_key,
    )
    server = _Server(config)
    running = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await running
