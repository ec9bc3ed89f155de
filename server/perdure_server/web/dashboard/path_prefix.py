"""Lets the dashboard work behind a proxy that serves it under a path prefix, and strips that from each request.

Pages and redirects are written with paths that begin at "/". The prefix is put before those as the response leaves.
"""

import re
from urllib.parse import urlsplit

from starlette.requests import Request

_PREFIX = re.compile(r"(/[\w~%-][\w.~%-]*)+", re.ASCII)
# Users' text can't match, since a page escapes its quotes.
_OWN_LINK = re.compile(r"""( (?:href|src|action|formaction)=")(?=/)""")


def of(request: Request, public_url: str | None) -> str:
    """Return the prefix that the proxy names, or else that of the public address if the request came by that."""
    public = urlsplit(public_url or "")
    by_address = public.path if public.netloc == request.headers.get("host") else ""
    prefix = request.headers.get("x-forwarded-prefix", by_address).rstrip("/")
    return prefix if _PREFIX.fullmatch(prefix) else ""


def in_links(html: str, prefix: str) -> str:
    return _OWN_LINK.sub(rf"\g<1>{prefix}", html) if prefix else html
