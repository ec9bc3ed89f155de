"""One process's channel to one server."""

import asyncio
import re
import threading
from functools import partial
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from perdure._endpoints import Endpoints
from perdure._errors import PerdureError, Unavailable
from perdure._exchange import Exchange
from perdure._statuses import error_of
from perdure._wiring import BATCH_SERVICE, CHANNEL_OPTIONS, SERVICES
from perdure.v1.batch_service_pb2 import ExchangeRequest, ExchangeResponse

RESPONSE_TYPES = {
    method.name: GetMessageClass(method.output_type) for service in SERVICES for method in service.methods
}

_HUNG_UP = re.compile("(?i)socket closed|reset by peer")
_TLS_TROUBLES = {
    "CERTIFICATE_VERIFY_FAILED": "its certificate is not trusted; give its authority in PERDURE_TLS or tls=",
    "(?i)hostname|peer name": "its TLS certificate is not for this host",
    "WRONG_VERSION_NUMBER": "it does not use TLS; set PERDURE_TLS=false or tls=False",
    "(?i)handshake": "the TLS handshake failed",
}


class Channel:
    def __init__(self, endpoints: Endpoints, address: str) -> None:
        self.address = address
        self._metadata, self._uses_tls = endpoints.metadata[address], endpoints.uses_tls
        self.is_doubted = False
        self._channel = channel = endpoints.open(address, CHANNEL_OPTIONS)
        self._lock = threading.Lock()
        self._exchanges: dict[asyncio.AbstractEventLoop | None, Exchange] = {}

        self._stubs: dict[str, Any] = {
            method.name: channel.unary_unary(
                f"/{service.full_name}/{method.name}",
                response_deserializer=RESPONSE_TYPES[method.name].FromString,
            )
            for service in SERVICES
            for method in service.methods
        }
        self._exchange_stub: Any = channel.stream_stream(
            f"/{BATCH_SERVICE.full_name}/Exchange",
            ExchangeRequest.SerializeToString,
            ExchangeResponse.FromString,
        )

    def call(self, method: str, request: bytes, seconds: float) -> Any:
        try:
            return self._stubs[method](request, timeout=seconds, metadata=self._metadata)
        except grpc.RpcError as error:
            raise self.translate(error) from None
        except ValueError:
            raise self._closed() from None

    def send(self, method: str, request: bytes, seconds: float) -> "grpc.Future[Any]":
        try:
            future: grpc.Future[Any] = self._stubs[method].future(
                request, timeout=seconds, metadata=self._metadata
            )
        except ValueError:
            raise self._closed() from None
        return future

    def exchange(self, loop: asyncio.AbstractEventLoop | None) -> Exchange:
        """The stream of this event loop or, with none, the one that threads share."""
        exchange = self._exchanges.get(loop)
        if exchange is not None and exchange.is_open:
            return exchange

        with self._lock:
            self._exchanges = {each: other for each, other in self._exchanges.items() if other.is_open}
            if loop not in self._exchanges:
                try:
                    stub = partial(self._exchange_stub, metadata=self._metadata)
                    self._exchanges[loop] = Exchange(stub, self.translate, loop)
                except ValueError:
                    raise self._closed() from None
            return self._exchanges[loop]

    def translate(self, error: grpc.RpcError) -> PerdureError:
        details = error.details() or ""
        translated = error_of(error.code().value[0], details)
        if not isinstance(translated, Unavailable) or details.startswith("the server"):
            return translated
        return type(translated)(f"cannot reach a Perdure server at {self.address} ({self._cause(details)})")

    def is_alive(self, seconds: float) -> bool:
        """Whether the server's process answers at all, however far behind it may be with its work."""
        try:
            check: Any = self._channel.unary_unary("/grpc.health.v1.Health/Check")
            check(b"", timeout=seconds)
        except (grpc.RpcError, ValueError):
            return False
        return True

    def close(self) -> None:
        self._channel.close()

    def _cause(self, details: str) -> str:
        cause = details.rpartition(": ")[2]
        if not self._uses_tls:
            return f"{cause}; if it uses TLS, set PERDURE_TLS or tls=" if _HUNG_UP.search(details) else cause
        return next((meaning for sign, meaning in _TLS_TROUBLES.items() if re.search(sign, details)), cause)

    def _closed(self) -> Unavailable:
        return Unavailable(f"the connection to {self.address} was closed")
