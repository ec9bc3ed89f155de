"""What a page's handler works with: the HTTP request, its caller, and ways to call RPCs, read views and render."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from google.protobuf.message import Message
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from perdure._shared.errors import InvalidRequest
from perdure_server.rpc import services
from perdure_server.rpc.auth.access import VIEWERS, Caller
from perdure_server.rpc.backend import Backend
from perdure_server.views.reader import ViewReader
from perdure_server.web.dashboard import path_prefix
from perdure_server.web.dashboard.templating import TEMPLATES

Asked = TypeVar("Asked")
View = TypeVar("View")


def link(path: str, **parameters: Any) -> str:
    """Build a URL, leaving out the parameters that are None or empty."""
    query = urlencode(
        {name: value for name, value in parameters.items() if value not in (None, "")}, doseq=True
    )
    return f"{path}?{query}" if query else path


def redirect(url: str) -> Response:
    return RedirectResponse(url, 303)


@dataclass
class PageRequest:
    http: Request
    backend: Backend
    # See `path_prefix.py`.
    prefix: str
    # None on the sign-in and sign-out pages, and until the request has been authenticated.
    caller: Caller | None = None
    is_signed_in: bool = False
    # The posted form, or None unless the request is a POST.
    form: QueryParams | None = None

    @property
    def query(self) -> QueryParams:
        return self.http.query_params

    @property
    def run_id(self) -> str:
        return str(self.http.path_params["run_id"])

    def number(self, name: str) -> int | None:
        text = str(self.http.path_params.get(name) or self.query.get(name, ""))
        if text and not (text.isascii() and text.isdigit() and len(text) < 10):
            raise InvalidRequest(f"{name} must be a whole number, of at most nine digits")
        return int(text) if text else None

    def here(self, **changes: Any) -> str:
        """Return this page's URL, with some parameters changed."""
        kept = {name: self.query.getlist(name) for name in self.query if name != "done"}
        return link(quote(self.http.scope["path"]), **(kept | changes))

    def may(self, method: str) -> bool:
        """Return whether the caller's role allows this RPC."""
        return self.caller is not None and self.caller.role in services.METHODS[method].roles

    def require(self, method: str) -> None:
        assert self.caller is not None
        self.caller.require(services.METHODS[method].roles, method)

    async def call(self, method: str, request: Message) -> Any:
        assert self.caller is not None
        return await services.call(self.backend, self.caller, method, request)

    async def view(self, read: Callable[[ViewReader, Asked], View], asked: Asked) -> View:
        assert self.caller is not None
        self.caller.require(VIEWERS, "the dashboard")
        return await self.backend.view(self.caller, read, asked)

    async def render(self, template: str, status: int = 200, /, **shown: Any) -> Response:
        """Render a template on another thread, so that the event loop goes on serving the workers' calls."""
        shown |= {"req": self, "now": self.backend.writer.now(), "link": link}
        page = TEMPLATES.get_template(template)
        return HTMLResponse(
            await asyncio.to_thread(lambda: path_prefix.in_links(page.render(shown), self.prefix)), status
        )
