"""Keeps other web sites from using the API, posting to the dashboard, reading it, or putting it in a frame."""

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
    """Return the client's host without its port, so that a browser's several connections count as one caller."""
    return request.client.host if request.client else ""


def require_loopback_name(request: Request) -> None:
    """Refuse a request whose Host header is not a loopback name.

    This prevents DNS rebinding, in which a web site points its own name at 127.0.0.1 to reach this server.
    """
    try:
        name = urlsplit(f"//{request.headers.get('host', '')}").hostname
    except ValueError:
        name = None
    if not is_loopback(name or ""):
        raise Forbidden("without keys and TLS, this server answers only to localhost or a loopback address")


def require_own_origin(request: Request) -> None:
    """Refuse a POST that comes from another origin, which prevents cross-site request forgery.

    Browsers name the origin in headers that a page can't set. Another port on the same host is another origin.
    """
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin", "")
    is_own = site == "same-origin" if site else origin.partition("://")[2] == request.headers.get("host")
    if not is_own:
        raise Forbidden("this form was not sent from the dashboard itself, so nothing was done")


def require_local_program(request: Request) -> None:
    """On a server with no keys, refuse a request to the API unless the user or a local program has sent it."""
    require_loopback_name(request)
    refuse_forwarded(request)
    headers = request.headers
    site, origin = headers.get("sec-fetch-site", "none"), headers.get("origin")
    if site not in ("none", "same-origin") or (origin and origin.partition("://")[2] != headers.get("host")):
        raise Forbidden("this request comes from another site's page, which may use only signed addresses")


def refuse_forwarded(request: Request) -> None:
    """Refuse a request that a tunnel has brought, which would open a server with no keys to everyone."""
    if any(name in request.headers for name in ("forwarded", "x-forwarded-for", "x-real-ip")):
        raise Forbidden(
            "through a proxy or a tunnel, a server with no keys serves only webhooks and signed addresses"
        )
