"""The API's addresses, and the error handling and headers that every request goes through."""

import logging
from functools import partial
from urllib.parse import unquote

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from perdure._shared.errors import InvalidRequest, NotFound, PerdureError
from perdure_server.web.api import blobs, connect, events, hooks, openapi, responses, runs
from perdure_server.web.api.api_request import BAD_ESCAPES, ApiRequest, Shared

log = logging.getLogger("perdure.server")

_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
_BLOB_ROUTES = {"GET": blobs.download, "HEAD": blobs.download, "PUT": blobs.upload}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
# The signature is all that a signed address needs, so a page of any site may use one.
_FOR_ANY_SITE = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Allow-Headers": "Content-Type, Idempotency-Key, Last-Event-ID, Cache-Control",
}


class Api:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        paths = ("/api/{rest:path}", "/hooks/{rest:path}", "/perdure.{rest:path}")
        self.routes: list[BaseRoute] = [Route(path, self._serve, methods=_METHODS) for path in paths]

    async def _serve(self, request: Request) -> Response:
        req = ApiRequest(request, self._shared)
        try:
            with req.reservations:
                response = await _route(req)
        except ClientDisconnect:
            response = Response(status_code=400)
        except PerdureError as error:
            response = responses.refusal(error)
        except Exception:
            log.exception("the request to %s failed", ascii(request.scope["path"]))
            response = responses.refusal(PerdureError("the server failed at this request; its log says why"))

        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        if _is_signed_address(req):
            response.headers.update(_FOR_ANY_SITE)
        return response


async def _route(req: ApiRequest) -> Response:
    if req.http.method == "OPTIONS" and _is_signed_address(req):
        return Response(status_code=204)

    match _segments(req.http):
        case [service, name] if service.startswith("perdure."):
            method, serve = "POST", partial(connect.serve, req, service, name)
        case ["api", "run", name]:
            method, serve = "POST", partial(runs.start, req, name)
        case ["api", "entity", name, key, called]:
            method, serve = "POST", partial(runs.call_entity, req, name, key, called)
        case ["api", "runs", run_id]:
            method, serve = "GET", partial(runs.result, req, run_id)
        case ["api", "runs", run_id, "signals", name]:
            method, serve = "POST", partial(runs.signal, req, run_id, name)
        case ["api", "runs", run_id, "streams", name]:
            method, serve = "GET", partial(events.follow, req, run_id, name)
        case ["api", "blobs", digest]:
            if req.http.method not in _BLOB_ROUTES:
                return responses.wrong_method(", ".join(_BLOB_ROUTES))
            return await _BLOB_ROUTES[req.http.method](req, digest)
        case ["api", "openapi.json"]:
            method, serve = "GET", partial(_openapi_document)
        case ["hooks", app, name]:
            method, serve = "POST", partial(hooks.receive, req, app, name)
        case _:
            raise NotFound(
                "there is no such address; /api/openapi.json lists them, and a / in a name must be sent as %2F"
            )
    return await serve() if req.http.method == method else responses.wrong_method(method)


async def _openapi_document() -> Response:
    return responses.json_text(openapi.document())


def _segments(request: Request) -> list[str]:
    """Split the path before it is decoded, so that a name or a key may contain a slash."""
    path = request.scope["raw_path"].decode("latin-1").strip("/")
    try:
        return [unquote(each, errors="strict") for each in path.split("/")]
    except UnicodeDecodeError:
        raise InvalidRequest(BAD_ESCAPES) from None


def _is_signed_address(req: ApiRequest) -> bool:
    """Return whether only a signature can authorize the request, so that its response tells another site nothing."""
    parts = req.http.scope["raw_path"].strip(b"/").split(b"/")
    return req.is_signed and len(parts) == 5 and parts[:2] == [b"api", b"runs"]
