"""Signs a browser in with an API key.

The cookie is derived from the key, and no server keeps a session. So every server on the database accepts the
cookie, until the key is revoked.
"""

import re
import zlib

from starlette.requests import Request
from starlette.responses import Response

from perdure._shared.errors import Unauthorized
from perdure_server.core import api_keys
from perdure_server.rpc.auth.access import VIEWERS, credential
from perdure_server.web.cross_site import peer_of
from perdure_server.web.dashboard.page_request import PageRequest, redirect

# Matches a path on this site. A browser would treat a path that begins with // or /\ as another site's address.
_OWN_PATH = re.compile(r"/(?![/\\])[!-~]*")


def credential_of(request: Request) -> str | None:
    if ticket := request.cookies.get(_cookie_name(request)):
        return api_keys.digest_of_ticket(ticket)
    return credential(request.headers.get("authorization"))


async def sign_in(req: PageRequest, *, has_tls: bool) -> Response:
    wanted = req.query.get("next", "")
    onwards = redirect(wanted if _OWN_PATH.fullmatch(wanted) else "/")
    if not await req.backend.keyring.needs_key():
        return onwards
    if req.form is None:
        return await req.render("sign_in.html", error=None)

    key = req.form.get("key", "").strip()
    try:
        caller = await req.backend.keyring.identify(api_keys.digest_of(key), peer_of(req.http))
        caller.require(VIEWERS, "the dashboard")
    except Unauthorized as error:
        return await req.render("sign_in.html", 403, error=str(error))

    onwards.set_cookie(_cookie_name(req.http), api_keys.ticket_of(key), httponly=True, secure=has_tls)
    return onwards


async def sign_out(req: PageRequest) -> Response:
    response = redirect("/sign-in")
    response.delete_cookie(_cookie_name(req.http))
    return response


def _cookie_name(request: Request) -> str:
    """Return a name that depends on the host and port, since browsers share cookies among all ports of a host."""
    return f"perdure-{zlib.crc32(request.headers.get('host', '').encode()):x}"
