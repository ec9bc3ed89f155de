"""Plain HTTP to a server's dashboard, with no redirect followed."""

import html
import re
from contextlib import closing
from http.client import HTTPConnection
from typing import Any, NamedTuple
from urllib.parse import urlencode


class Reply(NamedTuple):
    status: int
    headers: Any
    html: str

    @property
    def text(self):
        """The page's text, as a reader sees it."""
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", self.html.partition("<main")[2])).split())

    @property
    def run_ids(self):
        return re.findall('<tr id="run-([0-9a-f]+)"', self.html)

    def link(self, pattern):
        return html.unescape(re.search(f'href="([^"]*)"[^>]*{pattern}', self.html)[1])


def get(server, path, headers=None, **parameters):
    query = f"?{urlencode(parameters, doseq=True)}" if parameters else ""
    return _request(server, "GET", path + query, None, headers or {})


def post(server, path, headers=None, **form):
    """Post a form. Without `headers`, send the headers that a browser sends for the dashboard's own forms."""
    return _request(
        server, "POST", path, urlencode(form), {"Origin": server.url} if headers is None else headers
    )


def _request(server, method, path, body, headers):
    with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=60)) as connection:
        connection.request(method, path, body, headers)
        reply = connection.getresponse()
        return Reply(reply.status, reply.headers, reply.read().decode())
