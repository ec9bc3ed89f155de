"""One address for two servers, which sends a browser to each of them in turn."""

import threading
from contextlib import closing, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

# These marks put the `site` of a test behind a balancer, with two servers on PostgreSQL.
on_two_servers = pytest.mark.parametrize("site", ["two servers"], indirect=True)
also_on_two_servers = pytest.mark.parametrize("site", ["one server", "two servers"], indirect=True)


class Balancer(ThreadingHTTPServer):
    """Sends each navigation to the server that did not get the one before it.

    So a form is posted to the server that did not render it, and the redirect that follows is read from the server
    that did not write. A page's live updates also come from the server that did not render it.
    """

    def __init__(self, first, second):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.url = f"http://127.0.0.1:{self.server_port}"
        # The method, the path and the server of each navigation.
        self.navigations = []
        self._servers = (first, second)
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def choose(self, method, path, is_navigation):
        with self._lock:
            server = self._servers[len(self.navigations) % 2]
            if is_navigation:
                self.navigations.append((method, path.partition("?")[0], server))
            return server

    def server_of(self, method, path):
        """Return the server that got the latest such navigation."""
        return next(each[2] for each in reversed(self.navigations) if each[:2] == (method, path))


class _Relay(BaseHTTPRequestHandler):
    def relay(self):
        server = self.server.choose(self.command, self.path, self.headers["Sec-Fetch-Mode"] == "navigate")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=60)) as connection:
            connection.request(self.command, self.path, body or None, dict(self.headers))
            reply = connection.getresponse()
            content = reply.read()

        # A browser drops the requests of a page that it leaves.
        with suppress(ConnectionError):
            self.send_response_only(reply.status)
            for name, value in reply.getheaders():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = relay
