"""Signing in with a key. No server keeps a session, so any of them knows the cookie, until the key is revoked."""

import re
import zlib

from starlette.requests import Request
from starlette.responses import Response

from perdure._shared.errors import Unauthorized
from perdure_server.core import api_keys
from perdure_server.rpc.access import VIEWERS, credential
from perdure_server.web.cross_site import peer_of
from perdure_server.web.dashboard.page_request import Visit, go_to

# A browser would take a second slash, or a backslash, as the start of another site's name.
_OWN_PATH = re.compile(r"/(?![/\\])[!-~]*")


def credential_of(request: Request) -> str | None:
    if ticket := request.cookies.get(_cookie_name(request)):
        return api_keys.digest_of_ticket(ticket)
    return credential(request.headers.get("authorization"))


async def sign_in(visit: Visit, *, has_tls: bool) -> Response:
    wanted = visit.query.get("next", "")
    onwards = go_to(wanted if _OWN_PATH.fullmatch(wanted) else "/")
    if not await visit.backend.keyring.needs_key():
        return onwards
    if visit.form is None:
        return await visit.page("sign_in.html", error=None)

    key = visit.form.get("key", "").strip()
    try:
        caller = await visit.backend.keyring.identify(api_keys.digest_of(key), peer_of(visit.request))
        caller.require(VIEWERS, "the dashboard")
    except Unauthorized as error:
        return await visit.page("sign_in.html", 403, error=str(error))

    onwards.set_cookie(_cookie_name(visit.request), api_keys.ticket_of(key), httponly=True, secure=has_tls)
    return onwards


async def sign_out(visit: Visit) -> Response:
    response = go_to("/sign-in")
    response.delete_cookie(_cookie_name(visit.request))
    return response


def _cookie_name(request: Request) -> str:
    """Cookies know nothing of ports, and two servers can share a host."""
    return f"perdure-{zlib.crc32(request.headers.get('host', '').encode()):x}"
