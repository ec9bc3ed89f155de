"""Calls `WorkerService` and `BlobService` as JSON over HTTP."""

import http.client
import json
import random
import ssl
import time
from contextlib import closing
from typing import Any

Json = dict[str, Any]

_CALL_SECONDS = 10
_PAUSE_SECONDS = 0.1
# The codes with which the server refuses a call for good. Any other error, a proxy's included, may pass.
_FINAL_CODES = {
    "invalid_argument",
    "failed_precondition",
    "not_found",
    "data_loss",
    "unauthenticated",
    "permission_denied",
}


class Refused(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Servers:
    """Calls one server, at first a random one, and moves to the next when a call fails."""

    def __init__(self, addresses: list[str], api_key: str | None, authority_file: str | None) -> None:
        self._addresses, self._index = addresses, random.randrange(len(addresses))
        self._tls = ssl.create_default_context(cafile=authority_file) if authority_file else None
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    def call(
        self, method: str, request: Json, seconds: float = _CALL_SECONDS, service: str = "WorkerService"
    ) -> Json | None:
        """Make one try, and return its reply. If the call should be repeated, pause and return None."""
        index, body = self._index, json.dumps(request, ensure_ascii=False).encode(errors="replace")
        try:
            with closing(self._connect(index, seconds + request.get("waitSeconds", 0))) as connection:
                connection.request("POST", f"/perdure.v1.{service}/{method}", body, self._headers)
                response = connection.getresponse()
                reply: Json = json.load(response)
        except (OSError, http.client.HTTPException, ValueError):
            pass
        else:
            if response.status == http.HTTPStatus.OK:
                return reply
            if reply.get("code") in _FINAL_CODES:
                raise Refused(reply["code"], reply["message"])

        self._index = (index + 1) % len(self._addresses)
        time.sleep(_PAUSE_SECONDS)
        return None

    def _connect(self, index: int, seconds: float) -> http.client.HTTPConnection:
        if self._tls:
            return http.client.HTTPSConnection(self._addresses[index], timeout=seconds, context=self._tls)
        return http.client.HTTPConnection(self._addresses[index], timeout=seconds)
