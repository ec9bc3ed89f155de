"""Signs a browser in with an API key, and out again.

Each sign-in is a session with a random cookie of its own. Sessions are in the database, so every server accepts the
cookie until the session expires, the user signs out, or the key is revoked.
"""

import re
import secrets
import zlib

from starlette.requests import Request, cookie_parser
from starlette.responses import Response

from perdure._shared.enums import Role
from perdure._shared.errors import Unauthorized
from perdure_server.core import api_keys
from perdure_server.engine.commands.session_commands import BeginSession, EndSession
from perdure_server.rpc.auth.access import VIEWERS, Caller, credential
from perdure_server.store.queries import sessions
from perdure_server.views.reader import ViewReader
from perdure_server.web.cross_site import peer_of
from perdure_server.web.dashboard.page_request import PageRequest, link, redirect

# Matches a path on this site. A browser would treat a path that begins with // or /\ as another site's address.
_OWN_PATH = re.compile(r"/(?![/\\])[!-~]*")


async def identify(req: PageRequest) -> Caller:
    """Return the caller whose session or API key the request has, or raise `Unauthorized`."""
    request = req.http
    if (digest := _session_of(request)) is None:
        return await req.backend.keyring.identify(
            credential(request.headers.get("authorization")), peer_of(request)
        )

    def read(reader: ViewReader, _: None) -> str | None:
        return sessions.key_digest(reader.connection, digest, reader.now)

    if (key_digest := await req.backend.quick_view(_stranger(request), read, None)) is None:
        raise Unauthorized("your session has ended")
    return await req.backend.keyring.identify(key_digest, peer_of(request))


def ask_for_key(req: PageRequest) -> Response:
    """Redirect to the sign-in page, which leads on to the page that was asked for, or back to a posted form's page."""
    is_form = req.http.method == "POST"
    wanted = _referring_page(req) if is_form else req.here()
    return redirect(
        link("/sign-in", next=None if wanted == "/" else wanted, unsent="yes" if is_form else None)
    )


def _referring_page(req: PageRequest) -> str:
    found = re.fullmatch(f"https?://[^/]*{re.escape(req.prefix)}(/.*)", req.http.headers.get("referer", ""))
    return found[1] if found else "/"


async def sign_in(req: PageRequest, *, has_tls: bool) -> Response:
    wanted = req.query.get("next", "")
    onwards = redirect(wanted if _OWN_PATH.fullmatch(wanted) else "/")
    if not await req.backend.keyring.needs_key():
        return onwards
    if req.form is None:
        return await req.render("sign_in.html", error=await _why_signed_out(req))

    key_digest = api_keys.digest_of(req.form.get("key", "").strip())
    try:
        caller = await req.backend.keyring.identify(key_digest, peer_of(req.http))
        caller.require(VIEWERS, "the dashboard")
    except Unauthorized as error:
        return await req.render("sign_in.html", 403, error=str(error))

    await _end_session(req)
    cookie = secrets.token_hex(32)
    await req.backend.ask(caller, BeginSession(api_keys.digest_of(cookie), key_digest))
    onwards.set_cookie(_cookie_name(req.http), cookie, path=req.prefix or "/", httponly=True, secure=has_tls)
    return onwards


async def sign_out(req: PageRequest) -> Response:
    await _end_session(req)
    response = redirect("/sign-in")
    response.delete_cookie(_cookie_name(req.http), path=req.prefix or "/")
    return response


async def _end_session(req: PageRequest) -> None:
    # Only a valid session is deleted, so that a stranger can't make the server write.
    if (digest := _session_of(req.http)) is not None and await _why_signed_out(req) is None:
        await req.backend.ask(_stranger(req.http), EndSession(digest))


async def _why_signed_out(req: PageRequest) -> str | None:
    """If the browser has a cookie that no longer works, return why."""
    try:
        if _session_of(req.http) is not None:
            await identify(req)
    except Unauthorized as error:
        return f"{error}; sign in again"
    return None


def _session_of(request: Request) -> str | None:
    # A dashboard at a shorter path of this host has a cookie of the same name. Browsers send the longest path's first,
    # and the parser keeps the last.
    pairs = request.headers.get("cookie", "").split(";")
    cookie = cookie_parser(";".join(reversed(pairs))).get(_cookie_name(request))
    return api_keys.digest_of(cookie) if cookie else None


def _stranger(request: Request) -> Caller:
    """Return a caller by which to take turns with others until the request has been authenticated."""
    return Caller("", Role.VIEWER, ("not signed in", peer_of(request)))


def _cookie_name(request: Request) -> str:
    """Return a name that depends on the host and port, since browsers share cookies among all ports of a host."""
    return f"perdure-{zlib.crc32(request.headers.get('host', '').encode()):x}"
