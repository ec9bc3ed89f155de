"""Builds the API's responses. An error is a JSON object with a `code` and a `message`, as in the Connect protocol."""

from collections.abc import Mapping

from starlette.responses import JSONResponse, Response

from perdure._shared.errors import PerdureError
from perdure._shared.status_codes import details_of, status_of
from perdure_server.web.http_statuses import http_status

_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def json_text(text: str, headers: Mapping[str, str] | None = None, status: int = 200) -> Response:
    return Response(text, status, headers, media_type="application/json")


def error(status: int, code: str, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return JSONResponse({"code": code, "message": message}, status, headers or _HEADERS_BY_STATUS.get(status))


def refusal(cause: PerdureError, status: int | None = None) -> Response:
    return error(status or http_status(cause), status_of(cause).name.lower(), details_of(cause))


def wrong_method(allowed: str) -> Response:
    return error(
        405, "unimplemented", f"this address takes only {allowed}, so nothing was done", {"Allow": allowed}
    )
