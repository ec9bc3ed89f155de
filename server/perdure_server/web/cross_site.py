"""What keeps other web sites out: they can neither post to the dashboard, nor read it, nor frame it."""

from urllib.parse import urlsplit

from starlette.requests import Request

from perdure._shared.endpoints import is_loopback
from perdure._shared.errors import Forbidden

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def peer_of(request: Request) -> str:
    """A browser opens several connections, so all that come from one host count as one caller's."""
    return request.client.host if request.client else ""


def require_loopback_name(request: Request) -> None:
    """A web page could otherwise reach loopback, by a name of its own that it points there."""
    try:
        name = urlsplit(f"//{request.headers.get('host', '')}").hostname
    except ValueError:
        name = None
    if not is_loopback(name or ""):
        raise Forbidden("without keys and TLS, this server answers only to localhost or a loopback address")


def require_own_origin(request: Request) -> None:
    """Browsers say where a post comes from, in headers that no page can set. Another port is another origin."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin", "")
    is_own = site == "same-origin" if site else origin.partition("://")[2] == request.headers.get("host")
    if not is_own:
        raise Forbidden("this form was not sent from the dashboard itself, so nothing was done")
