"""Servers that fail every call, over gRPC or over HTTP."""

import json
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

import grpc

_NO_DATABASE = "the server's database is unavailable"


class FailingServer(NamedTuple):
    address: str
    calls: list[str]


def broken_proxy(over_http: bool) -> AbstractContextManager[FailingServer]:
    """Fail with an error that is not the server's own, and that a careless worker would take for final."""
    if over_http:
        return _over_http(HTTPStatus.INTERNAL_SERVER_ERROR, "text/html", "<h1>500 Internal Server Error</h1>")
    return _over_grpc(grpc.StatusCode.INTERNAL, "Received RST_STREAM with error code 2")


def server_without_database(over_http: bool) -> AbstractContextManager[FailingServer]:
    if over_http:
        body = json.dumps({"code": "unavailable", "message": _NO_DATABASE})
        return _over_http(HTTPStatus.SERVICE_UNAVAILABLE, "application/json", body)
    return _over_grpc(grpc.StatusCode.UNAVAILABLE, _NO_DATABASE)


@contextmanager
def _over_grpc(code: grpc.StatusCode, details: str) -> Iterator[FailingServer]:
    calls: list[str] = []

    class Refusals(grpc.GenericRpcHandler):
        def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
            calls.append(handler_call_details.method)
            return grpc.stream_stream_rpc_method_handler(lambda _, context: context.abort(code, details))

    with ThreadPoolExecutor(4) as threads:
        server = grpc.server(threads, [Refusals()])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield FailingServer(f"127.0.0.1:{port}", calls)
        finally:
            server.stop(0).wait()


@contextmanager
def _over_http(status: HTTPStatus, content_type: str, body: str) -> Iterator[FailingServer]:
    calls: list[str] = []

    class Refusals(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            calls.append(self.path)
            self.send_response_only(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Refusals) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield FailingServer(f"127.0.0.1:{server.server_port}", calls)
        finally:
            server.shutdown()
