"""Converts gRPC errors to Perdure's, telling the server's own refusals from failures of the network or a proxy.

gRPC reports a reset stream or a proxy's HTTP error with statuses that can look final. Only the server's own refusal
is final. Any other failure becomes `Unavailable`, so that the call is retried. The one exception is a request that
is too large for a proxy.
"""

import re

import grpc
from grpc import StatusCode

from perdure._shared.errors import Overloaded, PerdureError, TooLargeForProxy, Unanswered, Unavailable
from perdure._shared.status_codes import NO_SUCH_METHOD, error_of, is_in_the_servers_words

# gRPC never generates these statuses itself, so they always come from the server.
_ALWAYS_THE_SERVERS = {
    StatusCode.INVALID_ARGUMENT,
    StatusCode.NOT_FOUND,
    StatusCode.ALREADY_EXISTS,
    StatusCode.FAILED_PRECONDITION,
    StatusCode.DATA_LOSS,
}
# These statuses come from the server, unless gRPC made them from a proxy's HTTP status 401 or 403.
_THE_SERVERS_UNLESS_HTTP = {
    StatusCode.UNAUTHENTICATED,
    StatusCode.PERMISSION_DENIED,
}
_KINDS = {StatusCode.DEADLINE_EXCEEDED: Unanswered, StatusCode.RESOURCE_EXHAUSTED: Overloaded}

_HTTP_STATUS = re.compile(r"http2 header with status: (\d+)")
_TOO_LARGE = "the request is over its size limit; raise that limit, which in nginx is client_max_body_size"
_HTTP_MEANINGS = {
    "413": _TOO_LARGE,
    "502": "it cannot reach the server",
    "504": "the server did not answer within its timeout, which in nginx is grpc_read_timeout",
}
_HUNG_UP = re.compile("(?i)socket closed|reset by peer|Expected SETTINGS frame")
_TLS_TROUBLES = {
    "CERTIFICATE_VERIFY_FAILED": "its certificate is not trusted; give its authority in PERDURE_TLS or tls=",
    "(?i)hostname|peer name": "its TLS certificate is not for this host",
    "WRONG_VERSION_NUMBER": "it does not use TLS; set PERDURE_TLS=false or tls=False",
    "(?i)handshake": "the TLS handshake failed",
}


def translate(error: grpc.RpcError, *, address: str, uses_tls: bool, on_stream: bool = False) -> PerdureError:
    """Return the error to raise.

    `on_stream` means that the error ended a batch stream, so no single request caused it.
    """
    code, details = error.code(), error.details() or ""
    http_status = found[1] if (found := _HTTP_STATUS.search(details)) else None

    if code is StatusCode.UNIMPLEMENTED and http_status is None:
        return PerdureError(f"{NO_SUCH_METHOD} for this call at {address}; upgrade the server")
    if (
        code in _ALWAYS_THE_SERVERS
        or (code in _THE_SERVERS_UNLESS_HTTP and http_status is None)
        or is_in_the_servers_words(details)
    ):
        return error_of(code.value[0], details)
    if http_status == "413" and not on_stream:
        return TooLargeForProxy(f"the proxy at {address} answered HTTP 413: {_TOO_LARGE}")

    cause = _proxy_cause(http_status) if http_status else _connection_cause(details, uses_tls)
    return _KINDS.get(code, Unavailable)(f"cannot reach a Perdure server at {address} ({cause})")


def _proxy_cause(http_status: str) -> str:
    meaning = _HTTP_MEANINGS.get(http_status, "it must pass gRPC calls on to the server")
    return f"a proxy answered HTTP {http_status}: {meaning}"


def _connection_cause(details: str, uses_tls: bool) -> str:
    if "RST_STREAM" in details:
        return "the call was reset, by a proxy or by a server that stopped"

    if details == "Deadline Exceeded":
        return "it did not answer in time; a change that was asked for may still be made"

    cause = details.rpartition(": ")[2]
    if not uses_tls:
        return f"{cause}; if it uses TLS, set PERDURE_TLS or tls=" if _HUNG_UP.search(details) else cause
    return next((meaning for sign, meaning in _TLS_TROUBLES.items() if re.search(sign, details)), cause)
