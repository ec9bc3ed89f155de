"""Keeps an embedded server to the process that it runs in."""

import secrets
from typing import Any

import grpc

from perdure._private_servers import HEADER

_REFUSAL = (
    "this server is embedded in another program, and serves that program alone; "
    'to let others in, pass listen="127.0.0.1:7420" to perdure.embedded'
)


class OwnProcessOnly(grpc.aio.ServerInterceptor):
    """Refuses each call that lacks the secret, before any of its messages is read."""

    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        given = dict(handler_call_details.invocation_metadata).get(HEADER, "")
        if secrets.compare_digest(given.encode(errors="replace"), self._secret):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_requests: object, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, _REFUSAL)
